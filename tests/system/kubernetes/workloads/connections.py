"""Opens new connections to PostgreSQL at a steady rate, and prints how many were lost.

Usage: connections.py HOST COUNT SECONDS

A connection counts only if the server answers on it, since a proxy accepts before it has reached anything.
"""

import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PORT = 5432
PATIENCE = 5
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


def count_lost(host: str, count: int, seconds: float) -> int:
    start = time.monotonic()
    attempts = []
    # A thread for each connection that waits, so that an outage does not slow the rate and hide its own length.
    with ThreadPoolExecutor(count) as pool:
        for number in range(count):
            time.sleep(max(0, start + seconds * number / count - time.monotonic()))
            attempts.append(pool.submit(is_lost, host, number))
    return sum(attempt.result() for attempt in attempts)


if __name__ == "__main__":
    print(count_lost(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
