//! The table of one comparison.

/// Named figures. Ratios make sense only for those that are costs.
pub type Figures = Vec<(&'static str, f64)>;

/// `samples` holds each column's rounds. The ratio is of the first column to the best of the others.
pub fn print(title: &str, names: &[&str], samples: &[Vec<Figures>]) {
    println!("\n| {} | {} | Ratio |\n|{}", title, names.join(" | "), "---|".repeat(names.len() + 2));
    for (row, (figure, _)) in samples[0][0].iter().enumerate() {
        let spreads: Vec<_> =
            samples.iter().map(|rounds| spread(rounds.iter().map(|figures| figures[row].1))).collect();
        let better = if figure.ends_with("per second") { f64::max } else { f64::min };
        let best_other = spreads[1..].iter().map(|[_, median, _]| *median).reduce(better).unwrap_or(f64::NAN);
        let cells = spreads.iter().map(|&[least, median, most]| {
            let digits = usize::from(median < 100.0) + usize::from(median < 10.0);
            format!("{median:.digits$} ({least:.digits$}–{most:.digits$})")
        });
        let ratio =
            if best_other > 0.0 { format!("{:.2}", spreads[0][1] / best_other) } else { String::new() };
        println!("| {figure} | {} | {ratio} |", cells.collect::<Vec<_>>().join(" | "));
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}
