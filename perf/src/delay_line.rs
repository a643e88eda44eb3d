//! A link with a delay, for kernels that have no netem. Packets to [`FAR`] come back that much later, as if they were from
//! there to [`NEAR`]. So a connection to a port at `FAR` reaches that port on this host, and TCP sees the whole delay.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const NEAR: &str = "10.99.0.1";
pub const FAR: &str = "10.99.0.2";
const DEVICE: &str = "delay0";
/// With much smaller packets, this relay would be what is measured. With packets as large as loopback's, the kernel may
/// never widen a receiver's window.
const MTU: usize = 9000;

/// Moves this thread and its later children to a new network namespace, which has only loopback and the link.
#[allow(unsafe_code)]
pub fn enter(delay: Duration) -> Result<()> {
    // SAFETY: it takes no pointer, and leaves the descriptors as they are.
    ensure!(unsafe { libc::unshare(libc::CLONE_NEWNET) } == 0, "can't make a network namespace");
    let device =
        Arc::new(File::options().read(true).write(true).open("/dev/net/tun").context("/dev/net/tun")?);
    // SAFETY: all zeros are a valid request, and the call gets its address.
    let has_device = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(DEVICE.bytes()).for_each(|(place, byte)| *place = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) == 0
    };
    ensure!(has_device, "can't make a tun device");
    let set_up = format!(
        "ip link set lo up && ip address add {NEAR} peer {FAR} dev {DEVICE} && ip link set {DEVICE} up mtu {MTU} txqueuelen 10000"
    );
    ensure!(Command::new("sh").args(["-c", &set_up]).status()?.success(), "can't set up the link");

    // TCP's windows bound what is in the channel. Both threads end with the process.
    let ((sender, packets), writer) = (mpsc::channel::<(Instant, Vec<u8>)>(), device.clone());
    std::thread::spawn(move || {
        let mut buffer = vec![0; MTU];
        while let Ok(count) = (&*device).read(&mut buffer) {
            let is_ipv4 = count >= 20 && buffer[0] >> 4 == 4;
            if is_ipv4 && sender.send((Instant::now() + delay, buffer[..count].to_vec())).is_err() {
                return;
            }
        }
    });
    std::thread::spawn(move || {
        for (due, mut packet) in packets {
            // Swapping the two addresses changes no checksum.
            packet[12..20].rotate_left(4);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = (&*writer).write(&packet);
        }
    });
    Ok(())
}
