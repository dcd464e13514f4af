//! `routes`: prints what an importing cloud needs, or applies this machine's part of it.

mod apply;

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anyhow::bail;
use ipnet::IpNet;

use super::{ConfigFile, Usage};
use crate::config::{self, Config};
use crate::text::printable;
use crate::tunnel::cluster;
use crate::tunnel::machine::{Setup, formats};

const EXAMPLES: &str = "\
Examples:
  sudo cmr-gateway routes --apply
  cmr-gateway routes --address 10.200.0.2
  cmr-gateway routes --format coredns --address 10.200.0.2 --address 10.200.0.3
  cmr-gateway routes --format kubernetes --namespace gateway | kubectl auth reconcile -f -";

/// Print or apply the redirect rule, routes and DNS entries that the imports need
///
/// With no flag, all of it is printed and explained. `run` itself changes nothing, and needs no privilege.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFile,
    /// As root: install this machine's rule, routes and DNS entry. They last until a reboot
    #[arg(long, conflicts_with_all = ["format", "addresses", "remove"])]
    apply: bool,
    /// Keep them in place and up to date until stopped, and then remove them. The package's unit runs this
    #[arg(long, requires = "apply")]
    watch: bool,
    /// As root: remove what --apply installed
    #[arg(long, conflicts_with_all = ["format", "addresses"])]
    remove: bool,
    /// Print only this, as the program reads it
    #[arg(long)]
    format: Option<Format>,
    /// Where other hosts reach this machine, if the importer listens on every interface. Repeat it for an address of
    /// the other family, and for replicas' DNS
    #[arg(long = "address", value_name = "IP")]
    addresses: Vec<IpAddr>,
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
    /// A systemd unit, for another host that has systemd-resolved
    Resolved,
    /// Routes, as a drop-in for systemd-networkd
    Networkd,
    /// The roles that a pod needs for its imports and exports
    Kubernetes,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    match args {
        Args { remove: true, .. } => return apply::remove(),
        Args { watch: true, .. } => return apply::watch(&args.config).await,
        Args { apply: true, .. } => return apply::once(&args.config).await,
        _ => {}
    }
    let config = args.config.load()?;
    match args.format {
        Some(Format::Kubernetes) => return print_manifests(&config, &args),
        None if config.service_importer.is_some() => return print_manifests(&config, &args),
        Some(_) if config.service_importer.is_some() => {
            bail!(Usage(
                "an importer with mode = \"kubernetes\" needs no rule or DNS entry; use --format kubernetes"
                    .into()
            ))
        }
        _ => {}
    }
    let (setup, _) = apply::read_setup(&config).await.ok_or_else(|| imports_nothing(&args.config))?;
    if !setup.mistakes.is_empty() {
        bail!(mistakes(&setup));
    }
    let cloud = Cloud::of(&setup, &args.addresses)?;
    let text = match args.format {
        None | Some(Format::Kubernetes) => cloud.explained(),
        Some(Format::Nft) => formats::nft(&setup, None),
        Some(format) => cloud.text(format)?,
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

fn imports_nothing(config: &ConfigFile) -> Usage {
    let file = config.path.display();
    Usage(format!("{file} has no import for this machine; add one with `cmr-gateway init --import FILE`"))
}

fn mistakes(setup: &Setup) -> Usage {
    Usage(Vec::from_iter(setup.mistakes.iter().map(|mistake| printable(&mistake.to_string()))).join("\n"))
}

/// What the other hosts of the importing cloud need.
struct Cloud<'a> {
    setup: &'a Setup,
    /// Where they reach importers. The first of each family is this machine's.
    addresses: Vec<IpAddr>,
}

impl<'a> Cloud<'a> {
    fn of(setup: &'a Setup, given: &[IpAddr]) -> Result<Self, Usage> {
        if given.len() > formats::MAX_SERVERS {
            return Err(Usage(format!("give --address at most {} times", formats::MAX_SERVERS)));
        }
        let listening =
            setup.importer.dns_listen.into_iter().chain([setup.importer.listen]).map(|it| it.ip());
        let mut addresses = given.to_vec();
        for ip in listening.filter(|ip| !ip.is_unspecified()) {
            addresses.extend(addresses.iter().all(|other| other.is_ipv4() != ip.is_ipv4()).then_some(ip));
        }
        Ok(Self { setup, addresses })
    }

    fn routes(&self) -> Result<Vec<(IpNet, IpAddr)>, Usage> {
        let route = |network: IpNet| {
            let via = self.addresses.iter().find(|ip| ip.is_ipv4() == network.addr().is_ipv4());
            via.map(|&via| (network, via)).ok_or_else(|| {
                let version = if network.addr().is_ipv4() { 4 } else { 6 };
                Usage(format!(
                    "say with --address which IPv{version} address of this machine {network} goes by"
                ))
            })
        };
        self.setup.networks().into_iter().map(route).collect()
    }

    fn dns_servers(&self) -> Result<Vec<SocketAddr>, Usage> {
        let listen = self.setup.importer.dns_listen.filter(|_| !self.setup.names.is_empty());
        let listen = listen.ok_or_else(|| Usage("no import has names, so no DNS entry is needed".into()))?;
        let served = self.addresses.iter().filter(|ip| {
            ip.is_ipv4() == listen.is_ipv4() || listen.is_ipv6() && listen.ip().is_unspecified()
        });
        Some(Vec::from_iter(served.map(|&ip| SocketAddr::new(ip, listen.port()))))
            .filter(|servers| !servers.is_empty())
            .ok_or_else(|| {
                Usage("importer.dns_listen is every interface; say with --address which IP to print".into())
            })
    }

    fn text(&self, format: Format) -> Result<String, Usage> {
        Ok(match format {
            Format::Networkd if self.setup.importer.is_local() => {
                return Err(Usage(
                    "this importer serves its own machine alone, so no host needs a route".into(),
                ));
            }
            Format::Networkd => formats::networkd(&self.routes()?),
            Format::Coredns => formats::coredns(self.setup, &self.dns_servers()?),
            Format::Dnsmasq => formats::dnsmasq(self.setup, &self.dns_servers()?),
            Format::Resolved | Format::Nft | Format::Kubernetes => {
                let mut servers = self.dns_servers()?;
                servers.retain(SocketAddr::is_ipv4);
                if servers.is_empty() {
                    return Err(Usage(
                        "the unit for systemd-resolved needs an IPv4 importer.dns_listen".into(),
                    ));
                }
                formats::resolved(self.setup, &servers)
            }
        })
    }

    fn explained(&self) -> String {
        let block = |text: Result<String, Usage>| {
            let text = text.unwrap_or_else(|missing| format!("({missing})"));
            String::from_iter(text.lines().map(|line| format!("    {line}").trim_end().to_owned() + "\n"))
        };
        let own = format!(
            "On this machine, send the imported addresses to the importer. The package's unit does that at each boot.\n   \
             Without it, run `sudo cmr-gateway routes --apply`, which also sets up this machine's DNS. The rule is\n   \
             (--format nft):\n\n{}",
            block(Ok(formats::nft(self.setup, None)))
        );
        if self.setup.importer.is_local() {
            return format!("   {own}");
        }
        let commands = |routes: Vec<_>| {
            routes.iter().map(|(to, via)| format!("ip route replace {to} via {via}\n")).collect()
        };
        let mut text = format!(
            "1. {own}\n\
             2. On the units' hosts or their router, route these addresses to this machine. Its cloud must let it receive\n   \
             them: turn off its source and destination check, or port security. The units must be in importer.allow_from.\n   \
             Until a reboot:\n\n{}\n   \
             To make them last, with netplan too, save this as /etc/systemd/network/FILE.d/cmr-gateway.conf and run\n   \
             `networkctl reload`. FILE is the network file that `networkctl status INTERFACE` names (--format networkd):\n\n{}",
            block(self.routes().map(commands)),
            block(self.text(Format::Networkd)),
        );
        if self.setup.names.is_empty() {
            return text;
        }
        text += "\n3. Have the units' DNS server ask the importer for these names. It must be in importer.allow_from too.\n";
        for (format, place) in [
            (Format::Coredns, "CoreDNS, at the top level of its Corefile (--format coredns)"),
            (Format::Dnsmasq, "Or dnsmasq 2.86 or later (--format dnsmasq)"),
            (
                Format::Resolved,
                "Or on each other host, enable this as cmr-gateway-dns.service (--format resolved)",
            ),
        ] {
            text += &format!("\n   {place}:\n\n{}", block(self.text(format)));
        }
        text
    }
}
