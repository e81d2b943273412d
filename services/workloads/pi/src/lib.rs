//! The interlock as a service. A thread of its own guards the fan, and needs neither the network
//! nor the disk to stop it.

mod device;
mod records;
mod service;
mod tools;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use redoubt_chassis::Node;
use redoubt_enforcer::Enforcer;
use redoubt_proto::interlock_server::InterlockServer;
use redoubt_rig::{Config, TICK, Wires};
use tokio::signal::unix::{SignalKind, signal};

use self::device::Device;

pub async fn serve(node: Arc<Node>, config: Config, wires: Box<dyn Wires>) -> Result<()> {
    let enforcer = Enforcer::open(&node)?;
    enforcer.scope.get_or_init(|| config.scope.clone());
    let device = Arc::new(Device::new(node.clone(), enforcer.clone(), config, wires));

    let (own, (alive, died)) = (device.clone(), tokio::sync::oneshot::channel::<()>());
    std::thread::Builder::new().name("interlock".into()).spawn(move || {
        let _alive = alive;
        loop {
            own.act(|_| {});
            std::thread::sleep(TICK);
        }
    })?;
    tokio::spawn(records::hand_over_for_ever(device.clone()));

    let routes = enforcer
        .start(Some(device.clone()))
        .add_service(InterlockServer::new(service::Service(device.clone())));
    let (mut hang_up, mut quit) = (signal(SignalKind::hangup())?, signal(SignalKind::quit())?);
    let served = tokio::select! {
        served = node.serve(routes, async { device.close() }) => served,
        _ = hang_up.recv() => Ok(()),
        _ = quit.recv() => Ok(()),
        _ = died => Err(anyhow!("the thread that guards the fan has ended")),
    };
    device.close();
    served
}
