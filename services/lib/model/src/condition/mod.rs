//! A grant's `when`: a CEL expression over a call's arguments.

mod cost;
mod values;

use std::{fmt, str::FromStr, sync::Arc};

use cel::{Context, Value, parser::Expression};

use self::{cost::Meter, values::Readings};

/// Besides the operators, and the macros `has`, `all`, `exists`, `exists_one`, `map` and `filter`.
const FUNCTIONS: [&str; 13] = [
    "startsWith",
    "endsWith",
    "contains",
    "matches",
    "size",
    "string",
    "int",
    "uint",
    "double",
    "bytes",
    "type",
    "duration",
    "timestamp",
];
const MAX_BYTES: usize = 2048;
const MAX_DEPTH: u16 = 24;
/// The two errors that quote nothing of the arguments.
pub const TOO_COSTLY: &str =
    "it takes more than 1,000,000 turns of its loops, or more than 2 seconds";
pub const TOO_PRECISE: &str = "it depends on more digits of a number than a condition can read";
/// The parser and the evaluator recurse, with frames too large for an ordinary thread.
const STACK_BYTES: usize = 64 << 20;

#[derive(Clone, Debug)]
pub struct Condition {
    source: String,
    expression: Arc<Expression>,
}

impl Condition {
    /// An error is for the caller to treat as a denial.
    pub fn holds(&self, args: &serde_json::Value) -> Result<bool, String> {
        self.holds_of(&[("args", args)])
    }

    pub fn holds_of(&self, variables: &[(&str, &serde_json::Value)]) -> Result<bool, String> {
        on_a_deep_stack(|| {
            let (meter, mut readings) = (Meter::start(), Readings::default());
            let nearest = self.evaluate(variables, &meter, &mut readings)?;
            for rounding in readings.others()? {
                if self.evaluate(variables, &meter, &mut Readings::with(rounding))? != nearest {
                    return Err(TOO_PRECISE.into());
                }
            }
            Ok(nearest)
        })
    }

    fn evaluate(
        &self,
        variables: &[(&str, &serde_json::Value)],
        meter: &Meter,
        readings: &mut Readings,
    ) -> Result<bool, String> {
        let mut context = Context::default();
        context.set_variable_resolver(meter);
        for (name, value) in variables {
            context.add_variable_from_value(*name, readings.read(value));
        }
        match context.resolve(&self.expression) {
            // `||` and `exists` pass over an error.
            _ if meter.is_spent() => Err(TOO_COSTLY.into()),
            Ok(Value::Bool(holds)) => Ok(holds),
            Ok(_) => Err("it is neither true nor false".into()),
            Err(error) => Err(crate::text::clip(&error.to_string(), 200).into_owned()),
        }
    }
}

/// CEL finds an unknown function only when it is called, which would deny every call with no word
/// of the cause.
fn check_function(name: &str) -> Result<(), String> {
    if FUNCTIONS.contains(&name) || !name.starts_with(char::is_alphabetic) {
        return Ok(());
    }
    Err(match crate::text::near(name, FUNCTIONS).first() {
        Some(near) => format!("CEL has no function `{name}`; did you mean `{near}`?"),
        None => format!("CEL has no function `{name}`; it has {}", FUNCTIONS.join(", ")),
    })
}

/// Also turns a panic in the CEL library into an error.
fn on_a_deep_stack<T: Send>(work: impl FnOnce() -> Result<T, String> + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread
            .map_err(|error| error.to_string())?
            .join()
            .map_err(|_| "the expression is malformed")?
    })
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(source: &str) -> Result<Self, String> {
        if source.len() > MAX_BYTES {
            return Err(format!(
                "a condition has at most {MAX_BYTES} bytes: split it over several grants"
            ));
        }
        on_a_deep_stack(|| {
            let parser = cel::parser::Parser::new().max_recursion_depth(MAX_DEPTH);
            let mut expression = parser.parse(source).map_err(|errors| {
                let first = errors.errors.first().map(|error| error.msg.as_str());
                format!(
                    r#"this is not valid CEL ({}); a condition looks like args.path.startsWith("docs/")"#,
                    crate::text::clip(first.unwrap_or_default(), 120)
                )
            })?;
            let references = expression.references();
            references.functions().into_iter().try_for_each(check_function)?;
            let is_fed =
                ["args", "observed", "result"].iter().any(|name| references.has_variable(name));
            if !is_fed && !references.variables().is_empty() {
                return Err("a condition reads the call's arguments as args.NAME".into());
            }
            cost::count_turns(&mut expression);
            Ok(Self { source: source.to_owned(), expression: Arc::new(expression) })
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source)
    }
}

crate::serde_as_text!(Condition);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_any_json() {
        let condition: Condition =
            "args.n < 10 && args.x > 0.5 && args.gone == null".parse().unwrap();
        assert_eq!(condition.holds(&json!({"n": 3, "x": 0.75, "gone": null})), Ok(true));
        assert_eq!(condition.holds(&json!({"n": 30, "x": 1, "gone": null})), Ok(false));
    }

    #[test]
    fn whole_numbers_do_arithmetic_and_every_listed_function_works() {
        let source = "args.n * 100 + 1 <= 301 && type(args.n) == int && has(args.s) && 'a' in args.l
            && args.l.all(x, x.startsWith('a') && x.endsWith('a') && x.contains('a') && x.matches('^a$'))
            && args.l.exists(x, size(bytes(x)) == 1) && args.l.exists_one(x, true)
            && args.l.map(x, x + x).filter(x, x == 'aa').size() == 1
            && string(args.n) == args.s && int(args.s) == 3 && uint(args.n) == 3u && double(args.n) == 3.0
            && timestamp('2026-01-01T00:00:00Z') + duration('1h') > timestamp('2026-01-01T00:30:00Z')";
        assert!(FUNCTIONS.iter().all(|name| source.contains(&format!("{name}("))));
        assert_eq!(
            source.parse::<Condition>().unwrap().holds(&json!({"n": 3, "s": "3", "l": ["a"]})),
            Ok(true)
        );
        assert!(
            "args.s.startswith('a')".parse::<Condition>().unwrap_err().contains("`startsWith`?")
        );
    }

    #[test]
    fn c14_loops_in_loops_end_at_the_cost_limit_however_they_are_written_and_a_long_list_does_not()
    {
        let args = json!({ "xs": Vec::from_iter(0..5000) });
        let holds = |source: &str| source.parse::<Condition>().unwrap().holds(&args);
        for source in [
            "args.xs.all(a, args.xs.all(b, a + b >= 0))",
            "args.xs.map(a, args.xs.filter(b, b < 0)).size() > 0",
            "args.xs.exists_one(a, args.xs.map(b, b).size() == a) || true",
        ] {
            assert_eq!(holds(source), Err(TOO_COSTLY.into()), "{source}");
        }
        assert_eq!(holds("args.xs.map(a, a + 1).filter(a, a > 0).all(a, a <= 5000)"), Ok(true));
    }

    #[test]
    fn c23_a_number_is_judged_as_it_is_sent_or_not_at_all() {
        let holds = |source: &str, args: &str| {
            source.parse::<Condition>().unwrap().holds(&serde_json::from_str(args).unwrap())
        };
        let large = r#"{"n": 123456789012345678901, "m": 123456789012345678902}"#;
        assert_eq!(holds("args.n > 100", r#"{"n": 123456789012345678901}"#), Ok(true));
        assert_eq!(holds("args.n == 0.1 && args.m == 100", r#"{"n": 0.10, "m": 1e2}"#), Ok(true));
        for (source, args) in [
            ("args.n <= 100", r#"{"n": 100.00000000000000000001}"#),
            ("args.n > 0", r#"{"n": 1e-999}"#),
            ("args.n == args.m", large),
        ] {
            assert_eq!(holds(source, args), Err(TOO_PRECISE.into()), "{source}");
        }
        assert_eq!(holds("args.n < 100", r#"{"n": 1e999}"#), Ok(false));
    }

    #[test]
    fn a_missing_argument_or_a_non_boolean_is_an_error() {
        assert!("args.a == 1".parse::<Condition>().unwrap().holds(&json!({})).is_err());
        assert!("args.a".parse::<Condition>().unwrap().holds(&json!({"a": "yes"})).is_err());
    }

    #[test]
    fn malformed_and_deeply_nested_expressions_are_refused() {
        let nested = format!("{}args.a{}", "(".repeat(900), ")".repeat(900));
        for source in ["args.a ==", "", "branch == 'x'", &nested] {
            assert!(source.parse::<Condition>().is_err(), "{source}");
        }
    }

    #[test]
    fn the_longest_chain_does_not_overflow_the_stack() {
        let chain = format!("args.a{}>0", "+1".repeat(1015));
        if let Ok(condition) = chain.parse::<Condition>() {
            assert_eq!(condition.holds(&json!({"a": -3})), Ok(true));
        }
    }
}
