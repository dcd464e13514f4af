//! Draws the topology as SVG, one path below another.

use maud::{Markup, html};

use super::topology::{Node, Path};
use crate::status::table::Tone;
use crate::text::{excerpt, printable};

const PATHS_SHOWN: usize = 12;
const NODES_SHOWN: usize = 5;

const WIDTH: usize = 1160;
const HEADING_HEIGHT: usize = 34;
const PATH_GAP: usize = 18;
const ROW_HEIGHT: usize = 54;
const NODE_HEIGHT: usize = 44;
/// A little more than one character of a title takes.
const CHARACTER_WIDTH: usize = 8;

#[derive(Clone, Copy)]
struct Column {
    heading: &'static str,
    left: usize,
    width: usize,
}

impl Column {
    fn right(self) -> usize {
        self.left + self.width
    }
}

const CALLERS: Column = Column { heading: "Callers", left: 1, width: 230 };
const ENTRANCES: Column = Column { heading: "Ways in", left: 320, width: 210 };
const ROUTES: Column = Column { heading: "This gateway", left: 606, width: 170 };
const TARGETS: Column = Column { heading: "Reaches", left: 879, width: 280 };

pub fn render(mut topology: Vec<Path>) -> Markup {
    if topology.is_empty() {
        return html! { p.notice.idle { "Nothing is configured yet. Add a controller, a service or a site." } };
    }
    let hidden = topology.len().saturating_sub(PATHS_SHOWN);
    if hidden > 0 {
        topology.sort_by_key(|path| path.route.tone == Tone::Good);
        topology.truncate(PATHS_SHOWN);
    }
    let mut bottom = HEADING_HEIGHT;
    let mut drawn = Vec::new();
    for mut path in topology {
        let rows = [&mut path.callers, &mut path.entrances, &mut path.targets]
            .map(shorten)
            .into_iter()
            .fold(1, usize::max);
        drawn.push(draw_path(&path, bottom + rows * ROW_HEIGHT / 2));
        bottom += rows * ROW_HEIGHT + PATH_GAP;
    }
    html! {
        section.overview {
            svg.diagram viewBox={ "0 0 " (WIDTH) " " (bottom) } role="img" aria-label="Who reaches whom" {
                rect.gateway x=(ROUTES.left - 18) y="1" width=(ROUTES.width + 36) height=(bottom - 2) rx="14" {}
                @for column in [CALLERS, ENTRANCES, ROUTES, TARGETS] {
                    text.heading x=(column.left + column.width / 2) y="22" { (column.heading) }
                }
                @for path in drawn { (path) }
            }
            @if hidden > 0 { p.advice { (hidden) " more are in the tables below." } }
        }
    }
}

/// Returns how many rows are left.
fn shorten(nodes: &mut Vec<Node>) -> usize {
    if nodes.len() > NODES_SHOWN {
        let rest = nodes.split_off(NODES_SHOWN - 1);
        let is_busy = rest.iter().any(|node| node.is_busy);
        nodes.push(Node {
            is_busy,
            ..Node::new(format!("{} more", rest.len()), "in the tables below", Tone::Idle)
        });
    }
    nodes.len()
}

fn draw_path(path: &Path, middle: usize) -> Markup {
    // Which caller came by which way is not known, so their lines meet in between.
    let junction = (CALLERS.right() + ENTRANCES.left) / 2;
    html! {
        @for (y, node) in stacked(&path.callers, middle) {
            (edge(node, (CALLERS.right(), y), (junction, middle)))
            (draw_node(node, CALLERS, y))
        }
        @for (y, node) in stacked(&path.entrances, middle) {
            (edge(node, (junction, middle), (ENTRANCES.left, y)))
            (edge(node, (ENTRANCES.right(), y), (ROUTES.left, middle)))
            (draw_node(node, ENTRANCES, y))
        }
        @for (y, node) in stacked(&path.targets, middle) {
            (edge(node, (ROUTES.right(), middle), (TARGETS.left, y)))
            (draw_node(node, TARGETS, y))
        }
        (draw_node(&path.route, ROUTES, middle))
    }
}

/// Each node with the height of its centre.
fn stacked(nodes: &[Node], middle: usize) -> impl Iterator<Item = (usize, &Node)> {
    let first = middle + ROW_HEIGHT / 2 - nodes.len() * ROW_HEIGHT / 2;
    (first..).step_by(ROW_HEIGHT).zip(nodes)
}

fn edge(node: &Node, (x1, y1): (usize, usize), (x2, y2): (usize, usize)) -> Markup {
    let bend = (x1 + x2) / 2;
    html! { path.edge.(node.tone.class()).busy[node.is_busy] d=(format!("M{x1} {y1}C{bend} {y1} {bend} {y2} {x2} {y2}")) {} }
}

fn draw_node(node: &Node, column: Column, y: usize) -> Markup {
    let text_left = column.left + 28;
    let room = (column.width - 36) / CHARACTER_WIDTH;
    html! {
        g.node.(node.tone.class()) {
            title { (printable(&node.title)) ": " (printable(&node.note)) }
            rect x=(column.left) y=(y - NODE_HEIGHT / 2) width=(column.width) height=(NODE_HEIGHT) rx="8" {}
            circle cx=(column.left + 15) cy=(y) r="4" {}
            text.name x=(text_left) y=(y - 3) { (excerpt(&printable(&node.title), room)) }
            text.note x=(text_left) y=(y + 13) { (excerpt(&printable(&node.note), room * 4 / 3)) }
        }
    }
}
