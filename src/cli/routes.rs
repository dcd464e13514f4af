//! `routes`: what an importing cloud needs. It is printed, and never applied.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::bail;
use ipnet::IpNet;

use super::{ConfigFile, Usage};
use crate::config::{self, Config, Importer};
use crate::tunnel::cluster;

const EXAMPLES: &str = "\
Examples:
  cmr-gateway routes
  cmr-gateway routes --format nft | sudo nft -f -
  cmr-gateway routes --format coredns --address 10.200.0.2
  cmr-gateway routes --format kubernetes --namespace gateway | kubectl apply -f -";

/// Print the redirect rule, routes and DNS entries that the imports need
///
/// Nothing is applied: the gateway needs no privilege. With no format, all of it is printed and explained.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// Print only this, as the program reads it
    #[arg(long)]
    format: Option<Format>,
    /// Where other hosts reach this machine, if the importer listens on every interface
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    /// Where the gateway's pods run, for --format kubernetes
    #[arg(long, default_value = "cmr-gateway", value_parser = config::parse_kubernetes_name)]
    namespace: String,
    /// What those pods run as
    #[arg(long, value_name = "NAME", default_value = "cmr-gateway", value_parser = config::parse_kubernetes_name)]
    service_account: String,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// For `nft -f` on this machine. It can be applied again
    Nft,
    /// Server blocks for a Corefile
    Coredns,
    /// Lines for dnsmasq.conf
    Dnsmasq,
    /// A drop-in for systemd-resolved
    Resolved,
    /// The namespaces and roles that a pod needs for its imports and exports
    Kubernetes,
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    match args.format {
        Some(Format::Kubernetes) => return print_manifests(&config, args),
        None if config.service_importer.is_some() => return print_manifests(&config, args),
        Some(_) if config.service_importer.is_some() => {
            bail!(Usage(
                "an importer with mode = \"kubernetes\" needs no rule or DNS entry; use --format kubernetes"
                    .into()
            ))
        }
        _ => {}
    }
    let Some(importer) = config.importer.as_deref().filter(|_| !config.imports.is_empty()) else {
        let file = args.config.path.display();
        bail!(Usage(format!(
            "{file} imports nothing; run `routes` where [importer] and [imports.NAME] are set"
        )));
    };
    let needs = Needs::of(&config, importer, args.address);
    let text = match args.format {
        None => needs.explained(),
        Some(Format::Nft) => needs.nft(),
        Some(_) if needs.zones.is_empty() => bail!("no import has names, so no DNS entry is needed"),
        Some(format) => match needs.dns_server() {
            Some(server) => needs.dns(format, server),
            None => bail!(Usage(
                "importer.dns_listen is every interface; say with --address which IP to print".into()
            )),
        },
    };
    print!("{text}");
    Ok(ExitCode::SUCCESS)
}

fn print_manifests(config: &Config, args: &Args) -> anyhow::Result<ExitCode> {
    let text = cluster::manifests(config, &args.namespace, &args.service_account);
    if text.is_empty() {
        eprintln!(
            "{} needs no roles; they are for an importer with mode = \"kubernetes\", and for an export of a \
             cluster's names with [kubernetes].",
            args.config.path.display()
        );
    }
    print!("{text}");
    Ok(ExitCode::SUCCESS)
}

struct Needs<'a> {
    importer: &'a Importer,
    /// What must be sent to the importer.
    networks: Vec<IpNet>,
    zones: BTreeSet<&'a str>,
    /// This machine, as other hosts reach it.
    address: Option<IpAddr>,
}

impl<'a> Needs<'a> {
    fn of(config: &'a Config, importer: &'a Importer, address: Option<IpAddr>) -> Self {
        let imports = || config.imports.values().map(|import| &import.destinations);
        let zones: BTreeSet<&str> = imports().flat_map(|imported| imported.zones()).collect();
        let pool = (!zones.is_empty()).then_some(importer.pool.into());
        // nftables refuses a set whose networks overlap.
        let networks =
            IpNet::aggregate(&imports().flat_map(|imported| imported.networks()).chain(pool).collect());
        let listening = importer.dns_listen.into_iter().chain([importer.listen]).map(|socket| socket.ip());
        let address = address.into_iter().chain(listening).find(|ip| !ip.is_unspecified());
        Self { importer, networks, zones, address }
    }

    fn dns_server(&self) -> Option<SocketAddr> {
        Some(SocketAddr::new(self.address?, self.importer.dns_listen?.port()))
    }

    fn nft(&self) -> String {
        let listen = self.importer.listen;
        let rule = |(family, is_v4): (&str, bool)| {
            let networks = self.networks.iter().filter(|network| network.addr().is_ipv4() == is_v4);
            let networks = networks.map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let action = match listen.ip().is_unspecified() {
                true => format!("redirect to :{}", listen.port()),
                false => format!("dnat {family} to {listen}"),
            };
            (!networks.is_empty())
                .then(|| format!("\t\t{family} daddr {{ {networks} }} meta l4proto tcp {action}\n"))
        };
        let rules: String = [("ip", true), ("ip6", false)].into_iter().filter_map(rule).collect();
        let chain =
            |hook| format!("\tchain {hook} {{\n\t\ttype nat hook {hook} priority -110\n{rules}\t}}\n");
        // Declaring the table first lets it be deleted whether or not it was there.
        let table = "table inet cmr_gateway";
        format!("{table}\ndelete {table}\n{table} {{\n{}{}}}\n", chain("prerouting"), chain("output"))
    }

    fn dns(&self, format: Format, server: SocketAddr) -> String {
        let zones = self.zones.iter();
        match format {
            Format::Coredns => zones
                .map(|zone| format!("{zone}:53 {{\n    errors\n    cache 30\n    forward . {server}\n}}\n"))
                .collect(),
            Format::Dnsmasq => {
                zones.map(|zone| format!("server=/{zone}/{}#{}\n", server.ip(), server.port())).collect()
            }
            Format::Resolved | Format::Nft | Format::Kubernetes => {
                let domains = zones.map(|zone| format!("~{zone}")).collect::<Vec<_>>().join(" ");
                format!("[Resolve]\nDNS={server}\nDomains={domains}\n")
            }
        }
    }

    fn explained(&self) -> String {
        let indented = |text: String| text.lines().map(|line| format!("    {line}\n")).collect::<String>();
        let via = self.address.map_or_else(|| "IMPORTER_IP".to_owned(), |ip| ip.to_string());
        let routes = self.networks.iter().map(|network| format!("ip route replace {network} via {via}\n"));
        let mut text = format!(
            "1. On this machine, send the imported addresses to the importer. It lasts until a reboot, unless you\n   \
             include it in /etc/nftables.conf: `cmr-gateway routes --format nft | sudo nft -f -`\n\n{}\n\
             2. On the units' hosts, the Kubernetes nodes or their router, route these addresses to this machine.\n   \
             Its cloud must let it receive them: turn off its source and destination check, or port security.\n   \
             The units, or their nodes if those masquerade, must be in importer.allow_from.\n\n{}",
            indented(self.nft()),
            indented(routes.collect()),
        );
        if self.zones.is_empty() {
            return text;
        }
        text += "\n3. Have the units' DNS server ask the importer for these names. It must be in importer.allow_from too.\n";
        let Some(server) = self.dns_server() else {
            return text + "   Run this again with --address IP, this machine's, to see the entries.\n";
        };
        for (format, place) in [
            (Format::Coredns, "CoreDNS, at the top level of its Corefile (--format coredns)"),
            (Format::Dnsmasq, "Or dnsmasq (--format dnsmasq)"),
            (
                Format::Resolved,
                "Or on each host, in /etc/systemd/resolved.conf.d/cmr-gateway.conf (--format resolved)",
            ),
        ] {
            text += &format!("\n   {place}:\n\n{}", indented(self.dns(format, server)));
        }
        text
    }
}
