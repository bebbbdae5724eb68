"""Real ranks that stay alive between tests. Each case gets a fresh process group, of any size."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import dill
import torch
import torch.distributed as dist
import torch.distributed.tensor.debug
from accelerate.state import AcceleratorState, GradientState

from tests.support.launching import ROOT

TIME_LIMIT = 120
TIME_TO_COMPILE = 400  # With a cold cache, compiling alone can take 100 seconds.


class RankFailure(AssertionError):
    pass


class Pool:
    """Of CPU ranks over gloo, or with `device="cuda"` of ranks with a GPU each, over NCCL."""

    def __init__(self, device="cpu"):
        self.device = device
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else asking for a GPU would make it unusable after a fork.
        # Ranks fork from a server that has done the slow imports, so starting one takes a moment.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["tests.support.preload"])
        self._ranks, self._alone, self._store = [], [], None

    def run(self, size, function, *args, time_limit=TIME_LIMIT, **kwargs):
        """Call `function` on `size` ranks, and return their results. A failure or a hang ends all ranks."""
        while len(self._ranks) < size:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, self.device))
            process.start()
            theirs.close()
            self._ranks.append((process, ours))
        with tempfile.TemporaryDirectory() as folder:
            pipes = [pipe for _, pipe in self._ranks[:size]]
            for rank, pipe in enumerate(pipes):
                pipe.send_bytes(dill.dumps((rank, size, Path(folder, "store"), function, args, kwargs)))
            try:
                return self._collect(pipes, time.monotonic() + time_limit)
            except BaseException:
                self.close()
                raise

    def refusal(self, size, function, *args, **kwargs):
        """The message of the ValueError that `function` must raise, the same on every rank."""
        messages = self.run(size, _message_of_refusal, function, args, kwargs)
        assert len(set(messages)) == 1, messages
        assert messages[0] is not None, "No rank refused."
        return messages[0]

    def start_alone(self, size, function, *args):
        """Start ranks outside the pool, for a case that ends them. Nothing but their own errors stops them."""
        listener = socket.create_server(("127.0.0.1", 0))  # As under torchrun, the launcher holds the store.
        host, port = listener.getsockname()
        self._store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
        variables = {"WORLD_SIZE": str(size), "MASTER_ADDR": host, "MASTER_PORT": str(port)}
        variables |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
        task = dill.dumps((function, args))
        processes = [self._context.Process(target=_run_once, args=(rank, variables, task)) for rank in range(size)]
        for process in processes:
            process.start()
        self._alone += processes
        return processes

    def exit_codes(self, size, function, *args):
        """Of ranks that were started alone. As a launcher does, it ends the others when one fails."""
        processes, deadline = self.start_alone(size, function, *args), time.monotonic() + TIME_LIMIT
        while None in (codes := [process.exitcode for process in processes]):
            running = [process for process, code in zip(processes, codes, strict=True) if code is None]
            for process in running if any(codes) else ():
                process.kill()
            if not wait([process.sentinel for process in running], max(deadline - time.monotonic(), 0)):
                self.close()
                raise RankFailure(f"Some ranks hang: the exit codes are {codes}.")
        return codes

    def launch(self, script, *flags, ranks=2):
        """Like `launching.launch`, without the launcher and the seconds that each process takes to import torch."""
        with tempfile.NamedTemporaryFile("r") as output:
            codes = self.exit_codes(ranks, _run_script, output.name, [str(ROOT / script), *map(str, flags)])
            return max(codes) or min(codes), output.read()

    def close(self):
        for process in (*(process for process, _ in self._ranks), *self._alone):
            process.kill()
            process.join()
        self._ranks, self._alone = [], []

    def _collect(self, pipes, deadline):
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                for pipe in waiting:
                    os.kill(self._ranks[pipes.index(pipe)][0].pid, signal.SIGUSR1)
                time.sleep(0.5)
                raise RankFailure(f"Ranks {[pipes.index(pipe) for pipe in waiting]} hang; stderr has their stacks.")
            for pipe in ready:
                try:
                    failed, results[pipe] = dill.loads(pipe.recv_bytes())
                except EOFError:
                    raise RankFailure(f"Rank {pipes.index(pipe)} died.") from None
                if failed:
                    raise RankFailure(f"Rank {pipes.index(pipe)} failed:\n{results[pipe]}")
        return [results[pipe] for pipe in pipes]


def _message_of_refusal(function, args, kwargs):
    try:
        function(*args, **kwargs)
    except ValueError as error:
        return str(error)
    return None


def _run_once(rank, variables, task):
    os.environ.update(variables, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    function, args = dill.loads(task)
    code = 0
    try:
        function(*args)
    except SystemExit as stop:
        if not isinstance(code := stop.code or 0, int):
            print(code, file=sys.stderr)
            code = 1
    except Exception:
        sys.excepthook(*sys.exc_info())
        code = 1
    ctypes.pythonapi.Py_Exit(code)  # as a script ends: `multiprocessing` would skip the interpreter's finalization


def _run_script(output, words):
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), stream)
    os.chdir(ROOT)
    sys.argv = words
    sys.path.insert(0, str(Path(words[0]).parent))
    runpy.run_path(words[0], run_name="__main__")


def _serve(pipe, device):
    faulthandler.register(signal.SIGUSR1)
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # The reference is fp32.
    environment = dict(os.environ, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    environment.update(ACCELERATE_USE_CPU=str(device == "cpu").lower())
    while True:
        try:
            rank, size, store, function, args, kwargs = dill.loads(pipe.recv_bytes())
        except EOFError:
            return
        os.environ.clear()
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size))
        modules = len(sys.modules)
        try:
            if device == "cuda":
                torch.cuda.set_device(rank)
            backend, timeout = dist.get_default_backend_for_device(device), timedelta(seconds=TIME_LIMIT)
            dist.init_process_group(backend, store.as_uri(), timeout, world_size=size, rank=rank)
            result = dill.dumps((False, function(*args, **kwargs)))
            dist.barrier()
            dist.destroy_process_group()
            _forget_process_group()
            if len(sys.modules) > modules:
                gc.freeze()  # as in `preload`
        except BaseException:
            result = dill.dumps((True, traceback.format_exc()))
        pipe.send_bytes(result)


def _forget_process_group():
    """The next group will reuse the names of this one, which equal meshes in DTensor's caches still point to."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    torch.distributed.tensor.debug._clear_sharding_prop_cache()
    gc.collect()
