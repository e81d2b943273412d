//! Bounds the work of a condition, which an agent multiplies by the length of its arguments. The CEL
//! library has no such limit, so each turn of a loop is made to read a variable that counts.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use cel::{
    common::{
        ast::{CallExpr, EntryExpr, Expr, IdedExpr, operators},
        types::CelBool,
        value::CowVal,
    },
    context::VariableResolver,
};

const MAX_TURNS: u32 = 1_000_000;
/// One turn can search the whole of the arguments, so turns alone bound too little.
const MAX_TIME: Duration = Duration::from_secs(2);
/// No condition can spell it.
const TURN: &str = "@turn";

pub struct Meter {
    turns: AtomicU32,
    started: Instant,
}

impl Meter {
    pub fn start() -> Self {
        Self { turns: AtomicU32::new(0), started: Instant::now() }
    }

    pub fn is_spent(&self) -> bool {
        self.turns.load(Relaxed) > MAX_TURNS
    }
}

impl VariableResolver for Meter {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        (variable == TURN && !self.is_spent()).then_some(())?;
        let turns = if self.started.elapsed() > MAX_TIME { MAX_TURNS + 1 } else { 1 };
        self.turns.fetch_add(turns, Relaxed);
        Some(CowVal::Owned(Box::new(CelBool::from(true))))
    }
}

/// Makes it `@turn ? it : @turn`, which is an error once the meter is spent.
fn count_before(expression: &mut IdedExpr) {
    let turn = IdedExpr { id: expression.id, expr: Expr::Ident(TURN.into()) };
    let args = vec![turn.clone(), std::mem::take(expression), turn.clone()];
    let call = CallExpr { func_name: operators::CONDITIONAL.into(), target: None, args };
    *expression = IdedExpr { expr: Expr::Call(call), ..turn };
}

pub fn count_turns(expression: &mut IdedExpr) {
    match &mut expression.expr {
        Expr::Call(call) => {
            call.target.as_deref_mut().into_iter().chain(&mut call.args).for_each(count_turns)
        }
        Expr::List(list) => list.elements.iter_mut().for_each(count_turns),
        Expr::Select(select) => count_turns(&mut select.operand),
        Expr::Map(cel::common::ast::MapExpr { entries })
        | Expr::Struct(cel::common::ast::StructExpr { entries, .. }) => {
            for entry in entries {
                match &mut entry.expr {
                    EntryExpr::StructField(field) => count_turns(&mut field.value),
                    EntryExpr::MapEntry(it) => {
                        [&mut it.key, &mut it.value].into_iter().for_each(count_turns)
                    }
                }
            }
        }
        Expr::Comprehension(it) => {
            [&mut it.iter_range, &mut it.loop_step].into_iter().for_each(count_turns);
            // The library builds the list of a `map` or a `filter` in place only if it knows their shape.
            // Those have a test or a new element that each turn comes to, and stop at its error.
            match (&it.loop_cond.expr, &mut it.loop_step.expr) {
                (Expr::Literal(_), Expr::Call(step)) => match &mut step.args[..] {
                    [test, _, _] => count_before(test),
                    [_, IdedExpr { expr: Expr::List(new), .. }] => {
                        new.elements.iter_mut().for_each(count_before)
                    }
                    _ => count_before(&mut it.loop_cond),
                },
                _ => count_before(&mut it.loop_cond),
            }
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Unspecified => {}
    }
}
