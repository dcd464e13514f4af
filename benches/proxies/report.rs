//! The tables of the performance page.

/// Named figures of one round.
pub type Figures = Vec<(&'static str, f64)>;

/// Each contender's name and rounds.
pub type Samples = [(String, Vec<Figures>)];

/// Where a comparison's figures go. One figure is shown with its spread, and several by their medians.
pub struct Row {
    pub table: &'static str,
    pub label: &'static str,
    pub figures: &'static [&'static str],
}

/// Each table's title and text.
#[derive(Default)]
pub struct Report(Vec<(&'static str, String)>);

impl Report {
    pub fn add(&mut self, Row { table, label, figures }: &Row, samples: &Samples) {
        let index = self.0.iter().position(|(title, _)| title == table).unwrap_or_else(|| {
            let names = samples.iter().map(|(name, _)| &**name);
            let names: Vec<_> = names.chain((figures.len() == 1).then_some("Ratio")).collect();
            let rule = "---|".repeat(names.len() + 1);
            self.0.push((table, format!("| {table} | {} |\n|{rule}\n", names.join(" | "))));
            self.0.len() - 1
        });
        self.0[index].1 += &line(label, figures, samples);
    }

    pub fn print(&self) {
        self.0.iter().for_each(|(_, text)| print!("\n{text}"));
    }
}

/// Every figure, for whoever is watching.
pub fn details(samples: &Samples) -> String {
    samples[0].1[0].iter().map(|(figure, _)| line(figure, &[figure], samples)).collect()
}

fn line(label: &str, figures: &[&str], samples: &Samples) -> String {
    let medians = |(_, rounds): &(_, Vec<Figures>)| {
        let medians = figures.iter().filter_map(|figure| spread(figure, rounds));
        medians.map(|[_, median, _]| rounded(median, median)).collect::<Vec<_>>().join(" / ")
    };
    let cells = match figures {
        [figure] => with_ratio(figure, samples),
        _ => samples.iter().map(medians).collect(),
    };
    format!("| {label} | {} |\n", cells.join(" | "))
}

/// The ratio is of the first contender to the best of the others.
fn with_ratio(figure: &str, samples: &Samples) -> Vec<String> {
    let spreads: Vec<_> = samples.iter().map(|(_, rounds)| spread(figure, rounds)).collect();
    let better = if figure.ends_with("per second") { f64::max } else { f64::min };
    let best_other = spreads[1..].iter().flatten().map(|[_, median, _]| *median).reduce(better);
    let ratio = spreads[0].zip(best_other.filter(|best| *best > 0.0));
    let ratio = ratio.map(|([_, median, _], best)| format!("{:.2}", median / best));
    let cells = spreads.iter().map(|spread| {
        let [least, median, most] = (*spread)?.map(|value| rounded(value, spread.unwrap_or_default()[1]));
        Some(if least == most { median } else { format!("{median} ({least}–{most})") })
    });
    cells.chain([ratio]).map(Option::unwrap_or_default).collect()
}

/// To as many decimals as give `median` three digits, or none for a count.
fn rounded(value: f64, median: f64) -> String {
    let digits = usize::from(median < 100.0) + usize::from(median < 10.0);
    format!("{value:.*}", if median.fract() == 0.0 { 0 } else { digits })
}

/// The least, the median and the most.
fn spread(figure: &str, rounds: &[Figures]) -> Option<[f64; 3]> {
    let named = rounds.iter().flatten().filter(|(name, _)| *name == figure);
    let mut values: Vec<f64> = named.map(|(_, value)| *value).collect();
    values.sort_by(f64::total_cmp);
    Some([*values.first()?, values[values.len() / 2], *values.last()?])
}
