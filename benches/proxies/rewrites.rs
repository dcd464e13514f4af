//! One very large event, every address of which a rule rewrites.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use memchr::memmem;

use crate::backend::Controller;
use crate::contenders::{Kind, Stage};
use crate::messages::{self, Calls, RELATION};
use crate::report::Figures;
use crate::tls;

#[derive(Clone, Copy)]
pub enum Shape {
    /// Units with Juju's three keys, from the offerer.
    Units,
    /// The same from the consumer, each of which gains an egress network.
    Egress,
    /// One value that is a list of addresses.
    List,
}

pub async fn measure(stage: &Stage, calls: &Calls, shape: Shape, mib: usize) -> Result<Figures> {
    let (members, count) = members(shape, mib << 20);
    let event = format!(r#"{{"relation-token":"{RELATION}",{members}}}"#);
    let controller = Controller::new(0, &event);
    let (egress_networks, controller) =
        (controller.egress_networks.clone(), controller.start(tls::acceptor(&stage.dir)?)?);
    let contender =
        Stage { controllers: vec![controller.address()], ..stage.clone() }.start(Kind::Rewriting).await?;
    let (processes, mut connection) = (&contender.processes, contender.front.relate(0, calls).await?);
    let publish = calls.publish.replacen(r#""changed-units":"#, &format!(r#"{members},"unread":"#), 1);

    let (cpu, memory) = (processes.cpu()?, processes.peak_memory_kib()?);
    if let Shape::Egress = shape {
        connection.call(&publish).await?;
        ensure!(egress_networks.load(Relaxed) == count, "the call was not rewritten");
    } else {
        let event = connection.call(&calls.next).await?;
        ensure!(
            memmem::find_iter(&event, messages::SERVICE_HOST).count() == count,
            "the event was not rewritten"
        );
    }
    let (cpu, memory) = (processes.cpu()? - cpu, processes.peak_memory_kib()? - memory);
    Ok(vec![("CPU ms", cpu.as_secs_f64() * 1e3), ("peak MiB", memory / 1024.0)])
}

/// An event's members, of about `size` bytes, and how many edits they need.
fn members(shape: Shape, size: usize) -> (String, usize) {
    let host = |number: usize| format!("10.{}.{}.{}", number >> 16 & 255, number >> 8 & 255, number & 255);
    let unit = |number| {
        let host = host(number);
        format!(
            r#"{{"unit-id":{number},"settings":{{"egress-subnets":"{host}/32","ingress-address":"{host}","private-address":"{host}"}}}}"#
        )
    };
    let list = |item: &dyn Fn(usize) -> String| {
        let mut length = 0;
        let fits = |item: &String| {
            length += item.len() + 1;
            length < size
        };
        let items: Vec<_> = (0..).map(item).take_while(fits).collect();
        (items.join(","), items.len())
    };
    match shape {
        Shape::Units | Shape::Egress => {
            let (units, count) = list(&unit);
            (
                format!(r#""changed-units":[{units}]"#),
                if let Shape::Units = shape { 2 * count } else { count },
            )
        }
        Shape::List => {
            let (addresses, count) = list(&|number| host(number) + ":5432");
            (format!(r#""application-settings":{{"endpoints":"{addresses}"}}"#), count)
        }
    }
}
