"""A loopback proxy that stands for the network to a database, with a fixed round-trip time.

It runs as a process of its own: python -m bench.delay SERVER_PORT MILLISECONDS
"""

import collections
import contextlib
import select
import socket
import subprocess
import sys
import time


@contextlib.contextmanager
def proxy(server_port, milliseconds):
    """Gives the port to connect to."""
    command = [sys.executable, "-m", "bench.delay", str(server_port), str(milliseconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


def serve(server_port, seconds):
    """The whole delay is put on the answers. `select` has a finer timer than an event loop."""
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    peers, servers, due = {}, set(), collections.deque()
    while True:
        wait = max(due[0][0] - time.monotonic(), 0) if due else None
        for ready in select.select([listener, *peers], [], [], wait)[0]:
            if ready is listener:
                client, server = listener.accept()[0], socket.socket()
                server.connect(("127.0.0.1", server_port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                peers |= {client: server, server: client}
                servers.add(server)
            elif ready in peers:
                data = b""
                with contextlib.suppress(OSError):
                    data = ready.recv(2**18)
                if not data:
                    peers.pop(other := peers.pop(ready))
                    ready.close()
                    other.close()
                elif ready in servers:
                    due.append((time.monotonic() + seconds, peers[ready], data))
                else:
                    send(peers[ready], data)
        while due and due[0][0] <= time.monotonic():
            send(*due.popleft()[1:])


def send(end, data):
    with contextlib.suppress(OSError):
        end.sendall(data)


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]) / 1000)
