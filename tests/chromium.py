"""Headless Chromium, which can reach nothing but 127.0.0.1, and `cascade lab` in it."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from cascade.live.launching import HOST, free_port, running

PATIENCE_MS = 240_000  # a slow machine may be running another suite too


@contextlib.contextmanager
def launch_chromium():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH")
    with sync_playwright() as playwright:
        rules = f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"
        yield playwright.chromium.launch(executable_path=path, args=[rules])


class Lab:
    def __init__(self, browser, folder, port, token):
        self._browser, self.folder, self._address, self._token = browser, folder, f"http://{HOST}:{port}", token
        self.outside_requests = []

    def open(self, name):
        """A page on which all the notebook's cells have been set running."""
        page = self._browser.new_page(viewport={"width": 1280, "height": 1700})
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", self._note)
        page.goto(f"{self._address}/doc/tree/{name}?token={self._token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("jupyterapp.commands.execute('application:toggle-left-area')")
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        return page

    def open_cell(self, source):
        name, kernel = f"{secrets.token_hex(4)}.ipynb", {"name": "python3", "display_name": "Python 3"}
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)
        return self.open(name)

    def open_widget(self, source):
        page = self.open_cell(source)
        page.wait_for_selector(".vega-embed svg path", state="attached")
        return page

    def _note(self, request):
        if not request.url.startswith((self._address, "blob:", "data:")):
            self.outside_requests.append(request.url)


@contextlib.contextmanager
def cascade_lab(browser, folder):
    port, token, notebooks = free_port(), secrets.token_hex(16), Path(folder, "notebooks")
    command = [
        "cascade",
        "lab",
        "--dir",
        notebooks,
        "--no-browser",
        f"--port={port}",
        "--LabApp.expose_app_in_browser=True",
    ]
    command += ["--allow-root"] if os.geteuid() == 0 else []
    own = {f"JUPYTER{name}_DIR": str(Path(folder, name)) for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES")}
    with running(command, port, "/api", Path(folder, "lab.log"), {**own, "JUPYTER_TOKEN": token}):
        yield Lab(browser, notebooks, port, token)


def chart_of(page):
    """Everything that is drawn, to tell whether it has changed."""
    return page.locator(".vega-embed svg").inner_html()


def wait_for_another_chart(page, old):
    page.wait_for_function(
        "old => { const svg = document.querySelector('.vega-embed svg');"
        "return svg?.querySelector('path') && svg.innerHTML !== old }",
        arg=old,
    )


def slider_of(page, label):
    return page.locator(".widget-slider", has=page.get_by_text(label, exact=True)).locator(".noUi-handle")
