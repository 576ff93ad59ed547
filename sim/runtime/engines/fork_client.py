"""Ray starts this in place of a Python script. The fork server runs the script, and this lasts as long as that does.

It is run by path and imports next to nothing, since its whole point is to start at once.
"""

import marshal
import os
import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(sys.argv[1])
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(marshal.dumps((sys.argv[2:], dict(os.environ))))
        server.recv(1)
