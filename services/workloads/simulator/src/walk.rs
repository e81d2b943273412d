//! The motion: on each axis `dv = -γ·v·dt + σ·√dt·ξ`, and then `dp = v·dt`.

use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::{Settings, settings::DT};

/// The draws of one episode, whichever thread plays it.
pub struct Kicks(Xoshiro256PlusPlus);

impl Kicks {
    pub fn new(seed: u64, episode: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(
            seed.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(episode),
        ))
    }

    pub fn pair(&mut self) -> [f64; 2] {
        [self.0.sample(StandardNormal), self.0.sample(StandardNormal)]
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

    pub(crate) fn outward_speed(&self) -> f64 {
        let ([x, y], [vx, vy]) = (self.position, self.velocity);
        (x * vx + y * vy) / self.reach().max(f64::MIN_POSITIVE)
    }
}
