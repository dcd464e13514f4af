//! A site's link, a hub's site, an import or an export, which are shown, judged and counted alike.

use super::model::Status;
use super::sections::ago;
use super::table::{Cell, State, Table, Tone, code, joined, milliseconds, text};
use crate::link::{AcceptedLinkStatus, DialledLinkStatus, SessionStatus, Totals};
use crate::net::Destinations;

/// The words for one kind of link end.
#[derive(Clone, Copy, PartialEq)]
pub struct EndKind {
    /// In problems, and in the names and labels of metrics.
    pub name: &'static str,
    title: &'static str,
    /// Of the columns for the end itself, the other end, and the details.
    headings: [&'static str; 3],
    /// The problem of having no link.
    when_down: &'static str,
}

impl EndKind {
    pub const LINK: Self = Self::new("link", "Links", ["Link", "Hub", "As site"], "is down");
    pub const SITE: Self = Self::new("site", "Sites", ["Site", "From", "Ports"], "is not linked");
    pub const IMPORT: Self =
        Self::new("import", "Imports", ["Import", "Exporter", "Hosts"], "has no link to its exporter");
    pub const EXPORT: Self =
        Self::new("export", "Exports", ["Export", "Importer", "Hosts"], "has no importer");
    pub const ALL: [Self; 4] = [Self::LINK, Self::SITE, Self::IMPORT, Self::EXPORT];

    const fn new(
        name: &'static str,
        title: &'static str,
        headings: [&'static str; 3],
        when_down: &'static str,
    ) -> Self {
        Self { name, title, headings, when_down }
    }

    pub fn problem(self, name: &str) -> String {
        format!("{} {name} {}", self.name, self.when_down)
    }
}

pub struct LinkEnd<'a> {
    pub name: &'a str,
    details: String,
    /// An end that nobody has dialled has one link, which is down.
    pub links: Vec<Link<'a>>,
    pub totals: Totals,
}

pub struct Link<'a> {
    /// The other end's address.
    pub peer: Option<String>,
    pub session: Option<&'a SessionStatus>,
    /// The id of an accepted link's invitation, or why the link is down.
    note: Option<&'a str>,
}

impl Status {
    pub fn link_ends(&self, kind: EndKind) -> Vec<LinkEnd<'_>> {
        let hosts =
            |Destinations { hosts, ports }: &Destinations| format!("{} on {}", joined(hosts), joined(ports));
        let end = |name, details, links, totals| LinkEnd { name, details, links, totals };
        match kind {
            EndKind::LINK => Vec::from_iter(
                self.links.iter().map(|it| end(&it.name, it.site.clone(), dialled(&it.hubs), it.totals)),
            ),
            EndKind::SITE => Vec::from_iter(self.sites().map(|it| {
                let ports = joined(it.ports.iter().map(|port| format!("{} on {}", port.target, port.listen)));
                end(&it.name, ports, accepted(&it.links, &it.last_error), it.totals)
            })),
            EndKind::IMPORT => Vec::from_iter(
                self.imports
                    .iter()
                    .map(|it| end(&it.name, hosts(&it.destinations), dialled(&it.exporters), it.totals)),
            ),
            _ => Vec::from_iter(self.exports.iter().map(|it| {
                end(&it.name, hosts(&it.destinations), accepted(&it.importers, &it.last_error), it.totals)
            })),
        }
    }
}

fn dialled(links: &[DialledLinkStatus]) -> Vec<Link<'_>> {
    Vec::from_iter(links.iter().map(|link| Link {
        peer: Some(link.address.to_string()),
        session: link.session.as_ref(),
        note: link.error.as_deref(),
    }))
}

fn accepted<'a>(links: &'a [AcceptedLinkStatus], last_error: &'a Option<String>) -> Vec<Link<'a>> {
    let up = links.iter().map(|link| Link {
        peer: Some(link.source.to_string()),
        session: Some(&link.session),
        note: Some(&link.token_id),
    });
    up.chain(links.is_empty().then_some(Link { peer: None, session: None, note: last_error.as_deref() }))
        .collect()
}

impl LinkEnd<'_> {
    pub fn sessions(&self) -> impl Iterator<Item = &SessionStatus> {
        self.links.iter().filter_map(|link| link.session)
    }

    pub fn is_up(&self) -> bool {
        self.sessions().next().is_some()
    }

    pub fn streams(&self) -> u64 {
        self.sessions().map(|session| session.streams).sum()
    }
}

impl Link<'_> {
    pub fn state(&self) -> State {
        match self.session {
            None => State("down", Tone::Bad),
            Some(session) if !session.responsive => State("silent", Tone::Doubtful),
            Some(session) if session.peer_draining => State("draining", Tone::Doubtful),
            Some(_) => State("up", Tone::Good),
        }
    }
}

pub fn table(status: &Status, kind: EndKind) -> Table {
    let (ends, [own, other, details]) = (status.link_ends(kind), kind.headings);
    let all = ends.iter().flat_map(|end| end.links.iter().map(move |link| (end, link)));
    let note = if [EndKind::SITE, EndKind::EXPORT].contains(&kind) { "Token, or why" } else { "Why" };
    Table::new(kind.title, all, |(end, link)| {
        [
            (own, text(end.name)),
            (other, code(joined(&link.peer))),
            ("State", Cell::State(link.state())),
            ("Since", text(joined(link.session.map(|session| ago(status, session.since))))),
            ("Round trip", text(milliseconds(link.session.and_then(|session| session.round_trip_ms)))),
            ("Streams", text(joined(link.session.map(|session| session.streams)))),
            (details, text(&end.details)),
            (note, if link.session.is_some() { code(joined(link.note)) } else { text(joined(link.note)) }),
        ]
    })
}
