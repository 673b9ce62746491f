"""`hlopass-opt` in a fork of a process that has imported it. Importing JAX is nine tenths of a lit test's time.

python warm_opt.py SOCKET             serves, once it has printed a line
python warm_opt.py SOCKET WORDS...    is the command
"""

import json
import os
import socket
import socketserver
import sys


class Command(socketserver.BaseRequestHandler):
    def handle(self):
        from hlopass._opt import main

        message, streams, *_ = socket.recv_fds(self.request, 1 << 16, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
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
    import hlopass._opt.driver  # noqa: F401

    class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
        pass

    with Server(address, Command) as server:
        print(flush=True)
        server.serve_forever()
