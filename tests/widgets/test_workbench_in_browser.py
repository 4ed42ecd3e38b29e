"""The widgets in JupyterLab, started by `cascade lab`, with no network. Screenshots go to `$CASCADE_SCREENSHOTS`."""

import json
import os
from pathlib import Path

import pytest
from chromium import PATIENCE_MS, cascade_lab, chart_of, slider_of, wait_for_another_chart
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with cascade_lab(browser, tmp_path_factory.mktemp("lab")) as lab:
        yield lab
    assert lab.outside_requests == []


@pytest.fixture
def show(lab, request):
    pages = []

    def show(source, has_chart=True):
        pages.append((lab.open_widget if has_chart else lab.open_cell)(f"import cascade\n{source}"))
        return pages[0]

    yield show
    if folder := os.environ.get("CASCADE_SCREENSHOTS"):
        pages[0].locator(".jp-OutputArea-output:has(.widget-gridbox)").screenshot(
            path=Path(folder, f"{request.node.name}.png")
        )
    pages[0].close()


def open_fold(page, title):
    page.get_by_text("More controls").click()
    page.get_by_role("tab", name=title).click()


def test_the_budget_explorer(show):
    page = show("cascade.widgets.BudgetExplorer()")
    verdict = page.get_by_text("tokens cached below HBM")
    text, chart = verdict.inner_text(), chart_of(page)
    assert text.startswith("The request is in Tier-1. It restores")
    slider_of(page, "Waited, s").press("ArrowRight")
    wait_for_another_chart(page, chart)
    expect(verdict).not_to_have_text(text)
    expect(page.locator(".vega-embed svg")).to_contain_text("Cascade's choice")

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    page.context.new_cdp_session(page).send("Emulation.setCPUThrottlingRate", {"rate": 3})
    page.reload()
    expect(verdict).to_be_visible()
    chart = chart_of(page)
    box = page.locator(".widget-hbox", has=page.get_by_text("Prompt, tokens", exact=True)).locator("input")
    box.fill("16,384")
    box.press("Enter")
    expect(page.get_by_text("more than the prompt's 16,384")).to_be_visible()
    wait_for_another_chart(page, chart)


def test_the_what_if(show):
    page = show("cascade.widgets.WhatIf(cascade.Scenario(load=1.5, duration_s=120))")
    fcfs = page.locator("tr", has=page.get_by_text("fcfs", exact=True))
    page.get_by_role("button", name="Pin this run").click()
    expect(page.locator(".vega-embed svg")).to_contain_text("pinned")
    expect(page.locator('.role-legend-symbol path[stroke-dasharray="4,3"]')).to_have_css("stroke", "rgb(136, 136, 136)")
    numbers, chart = fcfs.inner_text(), chart_of(page)

    open_fold(page, "Engine")
    page.get_by_label("Guardband γ").fill("<b>0.5</b>")
    page.keyboard.press("Enter")
    expect(page.locator(".jp-OutputArea").get_by_role("alert")).to_contain_text("'<b>0.5</b>' is not a number")
    page.get_by_label("Guardband γ").fill("")
    page.keyboard.press("Enter")
    slider_of(page, "Instances").press("ArrowRight")
    expect(page.get_by_text("10 × qwen2.5-72b-mha")).to_be_visible()
    wait_for_another_chart(page, chart)
    assert fcfs.inner_text() != numbers
    expect(page.get_by_text("The pinned run had instances 9.")).to_be_visible()
    expect(page.locator(".jp-OutputArea").get_by_role("alert")).to_have_count(0)


def test_the_what_if_takes_a_large_upload_at_its_own_rate_and_a_pasted_command(show, tmp_path):
    rows = (f"{index / 2},1000,10,{'x' * 60_000}" for index in range(201))  # over Jupyter's own limit of 10 MB
    (tmp_path / "my log.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens,note", *rows]))
    page = show("cascade.widgets.WhatIf(cascade.Scenario(load=1.5, duration_s=20))")
    with page.expect_file_chooser() as choosing:
        page.get_by_text("or upload a log").click()
    choosing.value.set_files(tmp_path / "my log.csv")
    expect(page.get_by_text("my log.csv: 201 requests at 2.01 a second, over 100 s")).to_be_visible()
    expect(page.get_by_label("Trace", exact=True)).to_be_disabled()
    page.get_by_label("vLLM command").fill("vllm serve openai/gpt-oss-120b \\\n  -tp 2")
    page.keyboard.press("Tab")
    expect(page.get_by_text("1 × openai/gpt-oss-120b on gb200, TP2")).to_be_visible()


def test_progress_leaves_no_red_strip_an_error_is_short_and_no_news_is_offered(lab):
    page = lab.open_cell(
        "import time, cascade.progress\n"
        "with cascade.progress.progress_bar('working', 3, 'runs', shown=True) as report:\n"
        "    for ended in range(1, 4):\n"
        "        time.sleep(1.1), report(ended)\n"
        "cascade.Scenario(instances=0)"
    )
    output = page.locator(".jp-OutputArea")
    expect(output).to_contain_text("CascadeError")
    first, message = output.inner_text().strip().splitlines()
    assert (first, message[:24]) == ("At line 5 of its cell: cascade.Scenario(instances=0)", "CascadeError: instances:")
    expect(output.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(1)
    plugin = "@jupyterlab/apputils-extension:notification"
    settings = page.evaluate("plugin => jupyterapp.serviceManager.settings.fetch(plugin)", plugin)
    assert settings["schema"]["properties"]["fetchNews"]["default"] == "false"
    page.close()


def test_the_what_if_with_two_pools(show):
    page = show('cascade.widgets.WhatIf(cascade.Scenario(model="llama3-70b", instances=6, duration_s=120, load=1.5))')
    open_fold(page, "KV and pools")
    expect(page.get_by_label("HBM, tokens")).to_be_visible()
    expect(page.get_by_label("Hand-off, GB/s")).to_be_hidden()
    slider_of(page, "of which prefill").press("ArrowRight")
    expect(page.locator(".vega-embed svg")).to_contain_text("Prefill pool")
    expect(page.get_by_label("Hand-off, GB/s")).to_be_visible()


def test_the_inspector(show, lab):
    page = show('cascade.widgets.Inspector(cascade.simulate(cascade.Scenario(load=2, duration_s=120, policy="fcfs")))')
    verdict, menu = page.get_by_text("Its first token came after"), page.get_by_label("Violation")
    text, chart = verdict.inner_text(), chart_of(page)
    number = menu.locator("option").nth(20).inner_text().partition(":")[0]
    menu.select_option(index=20)
    expect(page.get_by_text(f"Request {number}:")).to_be_visible()
    wait_for_another_chart(page, chart)
    assert verdict.inner_text() != text
    page.get_by_role("button", name="Save for Perfetto").click()
    expect(page.get_by_text("Open it at ui.perfetto.dev")).to_be_visible()
    assert json.loads((lab.folder / f"fcfs-request-{number.replace(',', '')}.json").read_text())["traceEvents"]


def test_the_planner(show):
    workload = 'trace="chatbot", duration_s=60, model="Qwen/Qwen3-32B", tensor_parallel=2, prefill_instances=0'
    page = show(f'cascade.widgets.Planner(cascade.Scenario({workload}), {{"h200": 3.5}})', has_chart=False)
    page.get_by_label("TTFT target, s").fill("<b>2")
    page.get_by_role("button", name="Plan", exact=True).click()
    expect(page.locator(".jp-OutputArea").get_by_role("alert")).to_contain_text("'<b>2' is not a number")
    page.get_by_label("TTFT target, s").fill("2")
    page.get_by_label("TPOT target, s").fill("0.04")
    page.get_by_role("button", name="Plan", exact=True).click()
    expect(page.get_by_text("Stock vLLM needs")).to_be_visible()
    expect(page.get_by_alt_text("Cost against latency")).to_be_visible()
    page.get_by_label("b200, an hour").first.fill("5")
    expect(page.get_by_text("The controls have changed")).to_be_visible()
