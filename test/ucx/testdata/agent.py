"""A NIXL agent that does as it is told, in the manner of peer.c."""

import os
import sys
import time

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # NIXL logs to the standard output

import numpy
from nixl import nixl_agent, nixl_agent_config

SIZE, PORT = int(sys.argv[1]), int(sys.argv[2])
agent = nixl_agent("python", nixl_agent_config(enable_listen_thread=True, listen_port=PORT))
memory = numpy.zeros(SIZE, numpy.uint8)
agent.register_memory([(memory.ctypes.data, SIZE, 0, "")], "DRAM")
notifications = []


def wait_for(condition):
    while not condition():
        time.sleep(0.002)


def pattern(seed):
    start = numpy.uint64((int(seed) * 0x100000001B3 + 1) % 2**64)
    x = (numpy.arange(SIZE // 8, dtype=numpy.uint64) + start) * numpy.uint64(0x9E3779B97F4A7C15)
    return (x ^ x >> numpy.uint64(29)).view(numpy.uint8)


def fill(seed):
    memory[:] = pattern(seed)


def check(seed):
    assert numpy.array_equal(memory, pattern(seed)), "wrong data"


def transfer(operation, address, block, message):
    """Moves all the memory, block by block, with the blocks in reverse order at the peer."""
    address, block = int(address), int(block)
    offsets = range(0, SIZE, block)
    local = agent.get_xfer_descs([(memory.ctypes.data + o, block, 0) for o in offsets], "DRAM")
    remote = agent.get_xfer_descs([(address + o, block, 0) for o in reversed(offsets)], "DRAM")
    handle = agent.initialize_xfer(operation, local, remote, "go", message.encode())
    agent.transfer(handle)
    wait_for(lambda: agent.check_xfer_state(handle) != "PROC")
    agent.release_xfer_handle(handle)


def next_notification():
    def arrived():
        notifications.extend(agent.get_new_notifs().get("go", []))
        return notifications

    wait_for(arrived)
    return notifications.pop(0).hex()


commands = {
    "metadata": lambda: agent.get_agent_metadata().hex(),
    "load": lambda metadata: agent.add_remote_agent(bytes.fromhex(metadata)),
    "remove": lambda: agent.remove_remote_agent("go"),
    "fetch": lambda ip, port: agent.fetch_remote_metadata("go", ip, int(port)),
    "send": lambda ip, port: agent.send_local_metadata(ip, int(port)),
    "invalidate": lambda ip, port: agent.invalidate_local_metadata(ip, int(port)),
    "await-peer": lambda known: wait_for(lambda: agent.check_remote_metadata("go") == (known == "true")),
    "fill": fill,
    "check": check,
    "transfer": transfer,
    "notify": lambda size: agent.send_notif("go", pattern(1)[: int(size)].tobytes()),
    "next-notification": next_notification,
}
for line in sys.stdin:
    name, *arguments = line.split()
    try:
        print("ok", commands[name](*arguments) or "", file=answers, flush=True)
    except Exception as error:
        print("error", repr(error), file=answers, flush=True)
