//! Costs that were measured side by side, round after round.

use maypole::Result;
use std::fmt;

/// Measures one cost.
pub type Contestant<'a> = (&'static str, &'a dyn Fn() -> Result<f64>);

pub struct Row {
    pub work: String,
    unit: &'static str,
    /// Each one's cost in each round. The first is the one that is compared with the others.
    costs: Vec<(&'static str, Vec<f64>)>,
}

pub fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

pub fn median(sorted: &[f64]) -> f64 {
    sorted[sorted.len() / 2]
}

impl Row {
    pub fn new(work: impl Into<String>, unit: &'static str, names: impl IntoIterator<Item = &'static str>) -> Self {
        Self { work: work.into(), unit, costs: names.into_iter().map(|name| (name, Vec::new())).collect() }
    }

    /// Runs the contestants one after another, in a new order each round.
    pub fn in_turns(work: &str, unit: &'static str, rounds: u16, contestants: &[Contestant]) -> Result<Self> {
        let mut row = Self::new(work, unit, contestants.iter().map(|(name, _)| *name));
        for _ in 0..rounds {
            for index in row.new_order() {
                row.add(index, contestants[index].1()?);
            }
        }
        Ok(row)
    }

    pub fn new_order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.costs.len()).collect();
        fastrand::shuffle(&mut order);
        order
    }

    pub fn add(&mut self, contestant: usize, cost: f64) {
        self.costs[contestant].1.push(cost);
    }

    /// The median of the rounds.
    pub fn cost(&self, contestant: usize) -> f64 {
        median(&sorted(self.costs[contestant].1.iter().copied()))
    }

    /// For each of the others, the first's cost divided by that one's in each round, sorted.
    pub fn ratios(&self) -> impl Iterator<Item = (&'static str, Vec<f64>)> {
        let ours = &self.costs[0].1;
        self.costs[1..]
            .iter()
            .map(|(name, costs)| (*name, sorted(ours.iter().zip(costs).map(|(ours, cost)| ours / cost))))
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = self.costs[0].0;
        let width = self.costs.iter().map(|(name, _)| name.len() + 1).fold(10, usize::max);
        let mut ratios = self.ratios();
        for (index, (name, _)) in self.costs.iter().enumerate() {
            let work = if index == 0 { self.work.as_str() } else { "" };
            write!(f, "{work:<24}{name:<width$}{:>10.1} {:<6}", self.cost(index), self.unit)?;
            if let Some((_, ratios)) = (index > 0).then(|| ratios.next()).flatten() {
                let least = ratios[0];
                let most = ratios[ratios.len() - 1];
                write!(f, "{first} costs {:.2} times that ({least:.2} to {most:.2})", median(&ratios))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
