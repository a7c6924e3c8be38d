"""Python processes that start at once, as forks of a server that has imported the trainer.

A new process spends ten times longer on its imports than on a tiny run. So use `subprocess` only
where the start itself is under test: what gets imported, or what reads the environment on import.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
IMPORTED = (
    *("torch._dynamo", "albumentations", "pytest"),
    *("leanseg.cli", "leanseg.commands.train", "leanseg.config.sweep.plan"),
)
# Elsewhere a fork is unsafe. With a GPU, what the server's imports saw would depend on the test.
CAN_FORK = sys.platform == "linux" and os.environ.get("TRITON_INTERPRET") == "1"
PATIENCE = 300


@contextmanager
def python(*arguments, environment=None, fresh=False):
    """`python *arguments` in a session of its own, with all of its output in one pipe.

    It and its children do not outlive the block. A `fresh` one does its own imports.
    """
    arguments, environment = list(map(str, arguments)), os.environ | (environment or {})
    if CAN_FORK and not fresh:
        process = Fork(arguments, environment)
    else:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        command = [sys.executable, *arguments]
        process = psutil.Popen(command, env=environment, start_new_session=True, **pipes)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.stdout.close()
        process.wait()


def ended(process):
    """Its status and output. The pipe closes only when its workers and its twin are gone too."""
    output = process.communicate(timeout=PATIENCE)[0]
    return process.returncode, output


def on_ranks(function, *arguments, statuses=(0, 0)):
    """Calls `function(rank, *arguments)` in a process for each of the exit statuses expected."""
    code = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"
    path = {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    with ThreadPoolExecutor(len(statuses)) as readers, ExitStack() as stack:
        ranks = []
        for rank in range(len(statuses)):
            call = pickle.dumps(functools.partial(function, rank, *arguments)).hex()
            ranks.append(stack.enter_context(python("-c", code, call, environment=path)))
        found, outputs = zip(*readers.map(ended, ranks), strict=True)
    assert found == tuple(statuses), "\n".join(outputs)


class Fork(psutil.Process):
    """With what the tests use of `psutil.Popen`."""

    def __init__(self, arguments, environment):
        self.returncode = None
        (output, their_output), (news, their_news) = os.pipe(), socket.socketpair()
        self.stdout, self.news = open(output, "rb", 0), open(news.detach(), "r+b", 0)  # noqa: SIM115
        request = json.dumps([arguments, environment, os.getcwd()]).encode()
        socket.send_fds(_server(), [request], [their_output, their_news.fileno()])
        os.close(their_output), their_news.close()
        super().__init__(int(self.news.readline()))
        self.news.write(b"!")

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self.news], [], [], timeout)[0]:
            with self.news:
                self.returncode = int(self.news.readline())
        return self.returncode

    def wait(self):
        return self.poll(None)

    def communicate(self, timeout):
        output, deadline = b"", time.monotonic() + timeout
        while select.select([self.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (more := self.stdout.read(2**16)):
                self.wait()
                return output.decode(), None
            output += more
        raise TimeoutError(output.decode())


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen([sys.executable, "-m", __name__], stdin=theirs, cwd=ROOT)
    atexit.register(lambda: (ours.close(), server.wait()))
    return ours


def _serve():
    """Returns only in a fork, with the arguments that it is to run."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network for a version
    gc.disable()
    for name in IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system reaps the watchers
    while True:
        request, pipes, *_ = socket.recv_fds(requests, 2**20, 2)
        if not request:
            os._exit(0)
        if not os.fork():
            requests.close()
            return _start(*json.loads(request), *pipes)
        for pipe in pipes:
            os.close(pipe)


def _start(arguments, environment, folder, output, news):
    """Only a parent learns an exit status, so this process stays behind to pass it on."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        try:
            os.close(output)
            os.write(news, b"%d\n" % child)
            os.read(news, 1)  # psutil must have seen the child before it is gone
            os.write(news, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    os.dup2(output, 1), os.dup2(output, 2), os.close(output), os.close(news)
    # The old streams remember what kind of file they had.
    sys.stdout, sys.stderr = (open(n, "w", 1, "utf-8", closefd=False) for n in (1, 2))  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        sys.modules["torch"].set_num_threads(int(threads))
    return arguments


if __name__ == "__main__":
    first, *rest = _serve()
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = [first, *rest]
        runpy.run_path(first, run_name="__main__")
