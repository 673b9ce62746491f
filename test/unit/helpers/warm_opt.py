"""Run `hlopass-opt` in a fork of a server that has already imported it. Importing JAX is nine tenths of a lit test's
time.

    python warm_opt.py SOCKET             starts the server, which prints a line when it is ready
    python warm_opt.py SOCKET WORDS...    acts as the command `hlopass-opt WORDS...`
"""

import json
import os
import socket
import socketserver
import sys


class CommandHandler(socketserver.BaseRequestHandler):
    """Runs one command in a fork, with the client's standard streams and folder, and sends back its exit status."""

    def handle(self):
        from hlopass._opt import main

        message, streams, *_ = socket.recv_fds(self.request, 1 << 16, 3)
        for descriptor, stream in enumerate(streams):
            os.dup2(stream, descriptor)
        folder, *sys.argv = json.loads(message)
        os.chdir(folder)
        self.request.send(bytes([main()]))


if __name__ == "__main__":
    _, address, *words = sys.argv
    if words:
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            socket.send_fds(client, [json.dumps([os.getcwd(), "hlopass-opt", *words]).encode()], [0, 1, 2])
            sys.exit(client.recv(1)[0])
    # Each fork inherits this import.
    import hlopass._opt.driver  # noqa: F401

    class ForkingServer(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    with ForkingServer(address, CommandHandler) as server:
        print(flush=True)
        server.serve_forever()
