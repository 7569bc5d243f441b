"""The other process of the IPC tests. It imports no tallyalloc of its own."""

import ctypes
import multiprocessing
import traceback

import torch
import torch.multiprocessing


def serve(connection):
    names = {"torch": torch, "ctypes": ctypes}
    while True:
        try:
            code, given = connection.recv()
            names.update(given)
            del given
            exec(code, names)
            connection.send((True, names.pop("answer", None)))
        except EOFError:
            return
        except Exception:
            connection.send((False, traceback.format_exc()))


class Receiver:
    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def __call__(self, code, **given):
        """Runs `code` over there with the names given, and returns what it assigned to `answer`."""
        self.connection.send((code, given))
        worked, answer = self.connection.recv()
        if not worked:
            raise RuntimeError(answer)
        return answer

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.connection.close()
        self.process.join()
        assert failure or self.process.exitcode == 0
