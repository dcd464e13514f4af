"""Opens new connections to PostgreSQL at a steady rate, and prints `LOST of MADE`.

Usage: connections.py HOST COUNT SECONDS [MARKER]

It creates the file MARKER, and goes on beyond COUNT, at the same rate, until that is removed.
A connection counts only if the server answers on it, since a proxy accepts before it has reached anything.
"""

import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PORT = 5432
PATIENCE = 5
MAX_CONNECTIONS = 20_000
TLS_REQUEST = struct.pack("!II", 8, 80877103)


def is_lost(host: str, number: int) -> bool:
    try:
        with socket.create_connection((host, PORT), PATIENCE) as connection:
            connection.sendall(TLS_REQUEST)
            if (answer := connection.recv(1)) != b"S":
                raise ConnectionError(f"the answer was {answer!r}")
    except OSError as error:
        print(f"connection {number}: {error}", file=sys.stderr)
        return True
    return False


def main(host: str, count: int, seconds: float, marker: Path | None) -> None:
    if marker:
        marker.touch()
    start = time.monotonic()
    attempts = []
    # A thread for each connection that waits, so that an outage does not slow the rate and hide its own length.
    with ThreadPoolExecutor(count) as pool:
        for number in range(MAX_CONNECTIONS):
            if number >= count and not (marker and marker.exists()):
                break
            time.sleep(max(0, start + seconds * number / count - time.monotonic()))
            attempts.append(pool.submit(is_lost, host, number))
    print(sum(attempt.result() for attempt in attempts), "of", len(attempts))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]) if sys.argv[4:] else None)
