"""A real Jupyter kernel, driven as a front end would drive it."""

import ast
import os
import queue
import re
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from benchmarks.meter import Meter


@dataclass
class Execution:
    messages: list = field(default_factory=list)
    died: bool = False

    def of_type(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    @property
    def error(self):
        errors = self.of_type("error")
        return errors[0]["ename"] if errors else None

    @property
    def text(self):
        """What a reader would see in the end: each display in its last state."""
        shown = {}
        for number, message in enumerate(self.messages):
            content = message["content"]
            place = content.get("transient", {}).get("display_id", number)
            if message["msg_type"] == "stream":
                shown[place] = content["text"]
            elif message["msg_type"] == "error":
                shown[place] = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif message["msg_type"] in ("display_data", "update_display_data", "execute_result"):
                shown[place] = content["data"].get("text/plain", "") + "\n"
        return "".join(shown.values())


class Kernel:
    def __init__(self, folder, python=sys.executable, **environment):
        self._manager = KernelManager(
            transport="ipc", ip=f"{tempfile.gettempdir()}/kernel-{uuid.uuid4().hex}"
        )
        argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(argv=argv, language="python")
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self._manager.start_kernel(cwd=str(folder), env={**inherited, **environment})
        self.pid = self._manager.provisioner.pid
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(60)

    def start(self, code):
        self._request = self._client.execute(code, stop_on_error=False)
        self._execution = Execution()

    def finish(self, seconds=900, until=None):
        """Collect output until the cell ends, the kernel dies, or `until(execution)` holds."""
        deadline, nudge_at = time.monotonic() + seconds, time.monotonic() + 2
        while until is None or not until(self._execution):
            if time.monotonic() > deadline:
                raise TimeoutError(self._execution.text)
            try:
                message = self._client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                if not self._manager.is_alive():
                    self._execution.died = True
                    break
                if not self._execution.messages and time.monotonic() > nudge_at:
                    # ipykernel 7 can sleep through a request, until another comes.
                    self._client.kernel_info()
                    nudge_at += 2
                continue
            if message["parent_header"].get("msg_id") == self._request:
                self._execution.messages.append(message)
                if message["content"].get("execution_state") == "idle":
                    self._await_reply()
                    break
        return self._execution

    def _await_reply(self):
        """ipykernel 7.3 never reads a request that arrives while it sends a reply (ipython/ipykernel#1554)."""
        with suppress(queue.Empty):
            while self._client.get_shell_msg(timeout=5)["parent_header"].get("msg_id") != self._request:
                pass

    def run(self, code):
        self.start(code)
        return self.finish()

    def must_run(self, code):
        execution = self.run(code)
        if execution.error or execution.died or "UsageError" in execution.text:
            raise RuntimeError(execution.text or "the kernel died")
        return execution

    def metered(self, code):
        with Meter(self.pid) as meter:
            execution = self.must_run(code)
        return execution, meter

    def value(self, expression):
        return ast.literal_eval(self.must_run(f"print(repr({expression}))").text.splitlines()[-1])

    def interrupt(self):
        self._manager.interrupt_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
