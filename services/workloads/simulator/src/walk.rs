//! The motion: on each axis `dv = -γ·v·dt + σ·√dt·ξ`, and then `dp = v·dt`.

use rand::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Settings, settings::DT};

const AHEAD: usize = 16;

/// The draws of one episode, whichever thread plays it.
pub struct Kicks {
    random: Xoshiro256PlusPlus,
    /// Drawn ahead, in one tight loop.
    ahead: [[f64; 2]; AHEAD],
    used: usize,
}

impl Kicks {
    pub fn new(seed: u64, episode: u64) -> Self {
        let seed = seed.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(episode);
        Self {
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            ahead: Default::default(),
            used: AHEAD,
        }
    }

    #[inline(never)]
    fn draw_ahead(&mut self) {
        let mut random = self.random.clone();
        self.ahead.as_flattened_mut().fill_with(|| StandardNormal.sample(&mut random));
        (self.random, self.used) = (random, 0);
    }

    #[inline]
    pub fn pair(&mut self) -> [f64; 2] {
        if self.used >= AHEAD {
            self.draw_ahead();
        }
        self.used += 1;
        self.ahead[self.used - 1]
    }
}

/// It starts at rest in the centre.
#[derive(Clone, Copy, Debug, Default)]
pub struct Walker {
    pub position: [f64; 2],
    velocity: [f64; 2],
}

/// Many steps as one. The motion is linear and its kicks are normal, so two draws an axis give
/// exactly the distribution that the single steps would.
pub(crate) struct Leap {
    /// What is left of a velocity, and how far that has carried the walker.
    kept: f64,
    carried: f64,
    /// The lower triangle of the square root of the covariance of velocity and position.
    root: [f64; 3],
}

impl Leap {
    pub fn new(settings: &Settings, steps: u32) -> Self {
        let (decay, kick) = (1.0 - settings.damping * DT, settings.temperature.powi(2) * DT);
        let (mut kept, mut carried, [mut vv, mut vp, mut pp]) = (1.0, 0.0, [0.0_f64; 3]);
        for _ in 0..steps {
            kept *= decay;
            carried += kept * DT;
            (vv, vp) = (vv * decay * decay + kick, vp * decay);
            (vp, pp) = (vp + vv * DT, pp + 2.0 * vp * DT + vv * DT * DT);
        }
        Self {
            kept,
            carried,
            root: [vv.sqrt(), vp / vv.sqrt(), (pp - vp * vp / vv).max(0.0).sqrt()],
        }
    }

    /// The standard deviation of the position, on one axis.
    pub fn spread(&self) -> f64 {
        length([self.root[1], self.root[2]])
    }

    /// A distance that the walker will not cover within the leap, by seven standard deviations.
    pub fn stride(&self, walker: &Walker) -> f64 {
        length(walker.velocity) * self.carried + 7.0 * (self.root[1] + self.root[2])
    }
}

fn length([x, y]: [f64; 2]) -> f64 {
    (x * x + y * y).sqrt()
}

impl Walker {
    pub fn step(&mut self, settings: &Settings, kick: [f64; 2]) {
        for ((p, v), kick) in self.position.iter_mut().zip(&mut self.velocity).zip(kick) {
            *v += settings.temperature * DT.sqrt() * kick - settings.damping * *v * DT;
            *p += *v * DT;
        }
    }

    pub(crate) fn leap(&mut self, Leap { kept, carried, root }: &Leap, kicks: &mut Kicks) {
        for (p, v) in self.position.iter_mut().zip(&mut self.velocity) {
            let [a, b] = kicks.pair();
            *p += *v * carried + root[1] * a + root[2] * b;
            *v = *v * kept + root[0] * a;
        }
    }

    /// From the centre.
    pub fn reach(&self) -> f64 {
        length(self.position)
    }

    pub(crate) fn is_beyond(&self, radius: f64) -> bool {
        let [x, y] = self.position;
        x * x + y * y >= radius * radius
    }

    pub(crate) fn outward_speed(&self) -> f64 {
        let ([x, y], [vx, vy]) = (self.position, self.velocity);
        (x * vx + y * vy) / self.reach().max(f64::MIN_POSITIVE)
    }
}
