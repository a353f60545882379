"""A real JupyterLab on loopback, in headless Chromium."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import nbformat
from playwright.sync_api import sync_playwright

from tests.helpers import wait_until

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_QUIET_BROWSER = """--disable-gpu --disable-quic --no-first-run
--disable-background-networking --disable-component-update --disable-sync"""
_QUIET_SERVER = [
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false"},
    "notebook-extension/tracker": {"windowingMode": "none"},
}


class Lab:
    def __init__(self, folder, page, address, token):
        self.folder, self.page, self._address, self._token = folder, page, address, token
        self.foreign_requests = []
        page.route(lambda url: not url.startswith(address), self._refuse)

    def _refuse(self, route):
        self.foreign_requests.append(route.request.url)
        route.abort()

    def create(self, name, cells):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / name)
        self.open(name)

    def open(self, name):
        self.page.goto(f"{self._address}/doc/tree/{name}?token={self._token}&reset")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def command(self, name, wait=True, **arguments):
        call = f"jupyterapp.commands.execute({name!r}, {json.dumps(arguments)})"
        self.page.evaluate(f"async () => {{ {'await ' * wait}{call} }}")

    def cell(self, number):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(number)

    def run(self, number, wait=True):
        self.page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {number}")
        self.command("notebook:run-cell", wait)
        return self.cell(number).locator(".jp-OutputArea").first

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


@contextmanager
def open_lab(folder, width=1100, scale=1, **variables):
    home, token = folder / ".home", secrets.token_hex(16)
    for name, values in _SETTINGS.items():
        (path := home / "settings/@jupyterlab" / f"{name}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    places = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    environment.update(
        dict.fromkeys(places, str(home)), JUPYTERLAB_SETTINGS_DIR=str(home / "settings"), JUPYTER_TOKEN=token
    )
    environment.update(variables, MEMGUARD_CACHE_DIR=str(home / "store"))
    command = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--ip=127.0.0.1",
        "--port=0",
        "--no-browser",
        "--allow-root",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--expose-app-in-browser", *_QUIET_SERVER],
            cwd=folder,
            env=environment,
            stdout=log,
            stderr=log,
        )
    try:
        wait_until(lambda: "running at" in (home / "log").read_text(), 60)
        wait_until(lambda: any(file.read_text().endswith("}") for file in home.glob("jpserver-*.json")))
        port = json.loads(next(home.glob("jpserver-*.json")).read_text())["port"]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_QUIET_BROWSER.split())
            page = browser.new_page(viewport={"width": width, "height": 2400}, device_scale_factor=scale)
            page.set_default_timeout(60_000)
            page.on("dialog", lambda dialog: dialog.accept())
            yield Lab(folder, page, f"http://127.0.0.1:{port}", token)
            browser.close()
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(30)
