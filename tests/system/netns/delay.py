"""A point-to-point link with a fixed delay, for kernels that lack netem.

Usage: delay.py NAME_A NAME_B ONE_WAY_MS

Makes two tun devices, which may then be moved to other namespaces, and passes
packets between them until it is ended.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF = 0x400454CA
IFF_TUN = 0x0001
IFF_NO_PI = 0x1000
MAX_QUEUED = 10_000


def open_tun(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI)
    fcntl.ioctl(device, TUNSETIFF, request)
    return device


def carry(a: int, b: int, delay: float) -> None:
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for source in select.select([a, b], [], [], wait)[0]:
            packet = os.read(source, 65536)
            if len(in_flight) < MAX_QUEUED:
                target = b if source == a else a
                in_flight.append((time.monotonic() + delay, target, packet))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, target, packet = in_flight.popleft()
            try:
                os.write(target, packet)
            except OSError:
                # That end is not up yet, so the packet is lost.
                continue


if __name__ == "__main__":
    carry(open_tun(sys.argv[1]), open_tun(sys.argv[2]), int(sys.argv[3]) / 1000)
