"""Reads blocks from the Go program beside it, through NIXL: client.py IP PORT."""

import os
import sys
import time

import numpy
from nixl import nixl_agent, nixl_agent_config

ip, port = sys.argv[1], int(sys.argv[2])


def wait_for(condition):
    while not (result := condition()):
        time.sleep(0.001)
    return result


# NIXL uses metadata sockets only if its listening thread runs. Port 0 takes any.
agent = nixl_agent(f"client-{os.getpid()}", nixl_agent_config(enable_listen_thread=True, listen_port=0))
buffer = numpy.zeros(1 << 20, numpy.uint8)
agent.register_memory([(buffer.ctypes.data, buffer.size, 0, "")], "DRAM")
agent.send_local_metadata(ip, port)
agent.fetch_remote_metadata("blocks", ip, port)
wait_for(lambda: agent.check_remote_metadata("blocks"))

for block in (0, 7, 63):
    agent.send_notif("blocks", b"where %d" % block)
    address, size = map(int, wait_for(agent.get_new_notifs)["blocks"][0].split())
    local = agent.get_xfer_descs([(buffer.ctypes.data, size, 0)], "DRAM")
    remote = agent.get_xfer_descs([(address, size, 0)], "DRAM")
    transfer = agent.initialize_xfer("READ", local, remote, "blocks", b"read %d" % block)
    agent.transfer(transfer)
    wait_for(lambda: agent.check_xfer_state(transfer) != "PROC")
    agent.release_xfer_handle(transfer)
    if not numpy.array_equal(buffer[:size], (numpy.arange(size) + block) % 256):
        sys.exit(f"block {block} is wrong")
    print(f"block {block} is right")
