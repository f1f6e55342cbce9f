"""What the page answers: its findings, steps, ranges, launchers, critical path and lists."""

import pytest

import millstream as ms
from millstream.tracing.record.spans import Span
from support.pages import (
    MIDDLE_OF,
    details,
    drag_on_axis,
    point_at,
    reload,
    rows,
    selected,
    window,
)
from support.traces import Script, eventful, kernel, launched, write_events
from support.traces import profile as profile_of

# From the top of the drawing, in a trace whose first device has steps and spans.
STEPS_Y, SPANS_Y = 58, 78
PASSES = "forward", "backward"


def training():
    """Twelve steps, each with 30 us of exposed communication. Step 7's backward pass is slow."""
    script, now = Script(), 0
    compute, talk = script.stream("compute"), script.stream("talk")
    for number in range(12):
        end = now + (370 if number == 7 else 70)
        step = script.span(f"step {number}", now, end + 30)
        forward, backward = (script.span(name, now, now + 1, step) for name in PASSES)
        script.task(compute, "matmul", now, now + 30, submitted=now, span=forward)
        script.task(compute, "gradient", now + 30, end, submitted=now + 1, span=backward)
        shared = {"span": step, "meeting": step.name}
        script.task(talk, "all_reduce", end - 10, end + 30, submitted=now + 2, **shared)
        now = end + 30
    return script.trace


def on_host(name, category, start, length, **args):
    place = {"pid": 9, "tid": 9, "args": args}
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, **place}


@pytest.fixture
def profile(tmp_path):
    """As from PyTorch. The all-reduce evidently waits for the product, but no event says so."""
    events = [
        on_host("net.py(7): forward", "python_function", 0, 30),
        on_host("nn.Module: Linear_0", "python_function", 1, 20),
        on_host("aten::mm", "cpu_op", 2, 10, **{"Input Dims": [[4, 8], [8, 2]]}),
        on_host("cudaLaunchKernel", "cuda_runtime", 4, 4, correlation=1),
        on_host("net.py(9): share", "python_function", 30, 20),
        on_host("c10d::allreduce_", "cpu_op", 31, 10),
        on_host("cudaLaunchKernel", "cuda_runtime", 32, 4, correlation=2),
        kernel("gemm", 10, 500, correlation=1),
        kernel("ncclAllReduce", 512, 200, stream=8, correlation=2),
    ]
    return ms.load_trace(write_events(tmp_path / "profile.json", events))


def headline(tab, text):
    return tab.locator("#findings").get_by_role("link", name=text)


def test_the_failure_and_the_straggler_are_links_at_the_top(show):
    tab = show(eventful())
    headline(tab, "parse on io of rank 0 failed").click()
    assert selected(tab) == "parse"
    headline(tab, "Rank 1 kept the others waiting").click()
    assert tab.inner_text("#details > div") == "collective on compute, rank 1"


def test_a_hang_names_the_rank_that_never_came(show):
    script = Script()
    for rank in (0, 1):
        script.task(script.stream("talk", rank), "all_reduce", 10 + rank, meeting="world#1")
    script.task(script.stream("compute", 2), "other", 0, 100)
    tab = show(script.trace)
    headline(tab, "waits for rank 2").click()
    assert details(tab)["waits for"] == "rank 2" and "after" not in details(tab)


def test_the_step_that_stands_out_is_a_link_and_leads_the_table_by_duration(show):
    tab = show(training())
    assert rows(tab, "steps")[0][:5] == ["step 0", "100 µs", "70.0 µs", "30.0 µs", "0"]
    headline(tab, "step 7 stands out").click()
    assert (selected(tab), window(tab)) == ("step 7", [700_000, 1_100_000])
    assert tab.inner_text("#steps .selected .outlier") == "step 7"
    tab.locator("#steps").get_by_role("link", name="by duration").click()
    assert rows(tab, "steps")[0][:2] == ["step 7", "400 µs"]


def test_a_click_on_a_band_fits_it_and_sums_its_work(show):
    tab = show(training())
    tab.mouse.click(*point_at(tab, 250, STEPS_Y))
    assert (selected(tab), window(tab)) == ("step 2", [200_000, 300_000])
    assert details(tab) == {
        "took": "100 µs",
        "typical": "100 µs",
        "busy": "100 µs in 3 tasks",
        "compute": "70.0 µs",
        "collectives": "40.0 µs",
        "exposed": "30.0 µs",
    }
    tab.mouse.click(*point_at(tab, 250, SPANS_Y))
    reload(tab)
    assert (selected(tab), window(tab)) == ("backward", [230_000, 270_000])
    assert details(tab)["busy"] == "40.0 µs in 1 task"


def test_each_entry_into_an_inner_span_is_a_band_whatever_its_name(show):
    script, request = Script(), Span("GET /embed")
    stream = script.stream("s")
    for start in (0, 50):
        script.task(stream, "work", start, start + 50, span=Span("read a/b", request))
    tab = show(script.trace)
    tab.mouse.click(*point_at(tab, 75, SPANS_Y))
    assert (selected(tab), window(tab)) == ("read a/b", [50_000, 100_000])


def test_steps_that_prefetch_share_a_row_and_a_click_fits_all_their_tasks(show):
    script = Script()
    copy, compute = script.stream("copy"), script.stream("compute")
    for number in range(4):
        step, now = script.span(f"step {number}", number, number + 1), 100 * number
        more = {"submitted": number, "span": step}
        upload = script.task(copy, "upload", max(now - 50, 0), now + 10, **more)
        script.task(compute, "matmul", now + 10, now + 110, after=[(upload, "data")], **more)
    tab = show(script.trace)
    tab.mouse.click(*point_at(tab, 260, STEPS_Y))
    assert (selected(tab), details(tab)["took"]) == ("step 2", "100 µs")
    assert window(tab) == [150_000, 310_000]
    assert tab.evaluate("page.model.bands.every(band => band.row === page.view.band.row)")


def test_steps_that_overlap_are_all_drawn(show):
    script = Script()
    requests = script.stream("requests", concurrent=True)
    script.task(requests, "serve", 0, 100, span="long")
    script.task(requests, "serve", 40, 60, submitted=40, span="short")
    tab = show(script.trace)
    for y, name in [(STEPS_Y, "long"), (SPANS_Y, "short")]:
        tab.mouse.click(*point_at(tab, 50, y))
        assert selected(tab) == name


def test_dragging_on_the_axis_measures_and_does_not_pan(show):
    tab = show(training())
    tab.keyboard.press("w")
    before = window(tab)
    drag_on_axis(tab, 650, 350)
    assert window(tab) == before
    assert tab.evaluate("page.view.range") == pytest.approx([350_000, 650_000], abs=2000)
    assert selected(tab).startswith("A range of")
    tab.keyboard.press("Escape")
    assert tab.evaluate("page.view.range") is None


def test_a_range_sums_the_parts_of_tasks_that_are_in_it(show):
    tab = show(training())
    tab.goto(f"{tab.url}#range=20000,80000")
    reload(tab)
    assert details(tab) == {
        "busy": "60.0 µs in 3 tasks",
        "compute": "50.0 µs",
        "collectives": "20.0 µs",
        "exposed": "10.0 µs",
    }
    work = [(row[0], row[2]) for row in rows(tab, "kernels")]
    assert work == [("gradient", "40.0 µs"), ("all_reduce", "20.0 µs"), ("matmul", "10.0 µs")]


@pytest.mark.parametrize(
    "scope, starts",
    [("band=2", [0.2]), ("range=120000,310000", [0.1, 0.2, 0.3])],
)
def test_a_row_of_kernels_lists_the_tasks_that_it_counted(show, scope, starts):
    tab = show(training())
    tab.goto(f"{tab.url}#{scope}&tab=kernels")
    reload(tab)
    assert {row[0]: row[1] for row in rows(tab, "kernels")}["matmul"] == str(len(starts))
    tab.locator("#kernels").get_by_role("link", name="matmul").click()
    reload(tab)
    assert [row[2] for row in rows(tab, "found")] == [f"{start:.4f} ms" for start in starts]


def test_a_row_of_kernels_leaves_out_the_hosts_slices_of_that_name(show, tmp_path):
    tab = show(profile_of(tmp_path, on_host("fusion", "cpu_op", 0, 5), kernel("fusion", 5, 10)))
    tab.get_by_role("link", name="Kernels").click()
    tab.locator("#kernels").get_by_role("link", name="fusion").click()
    assert [row[-1] for row in rows(tab, "found")] == ["10.0 µs"]


def test_a_kernel_tells_who_launched_it(show, profile):
    tab = show(profile)
    tab.mouse.click(*tab.evaluate(MIDDLE_OF, "name:gemm"))
    told = details(tab)
    assert (told["op"], told["source"]) == ("aten::mm", "net.py(7): forward")
    assert (told["shapes"], told["span"]) == ("[4, 8], [8, 2]", "Linear_0/aten::mm")
    for name in ("cudaLaunchKernel", "gemm"):
        tab.locator("#details dd").get_by_role("link", name=name).click()
        assert selected(tab) == name


def test_time_by_op_and_by_line_is_the_summarys_and_leads_to_the_kernels(show, profile):
    tab, summary = show(profile), profile.summary()
    tab.get_by_role("link", name="Kernels").click()
    for grouping, totals in [("by op", summary.top_ops), ("by line", summary.top_lines)]:
        tab.get_by_role("link", name=grouping).click()
        expected = [[each.name, str(each.tasks), f"{each.total_us:.0f} µs"] for each in totals]
        assert len(expected) == 2 and [row[:3] for row in rows(tab, "kernels")] == expected
    tab.locator("#kernels").get_by_role("link", name="net.py(9): share").click()
    assert [row[0] for row in rows(tab, "found")] == ["ncclAllReduce"]


def test_an_inferred_wait_is_marked(show, profile):
    tab = show(profile)
    tab.keyboard.press("p")
    assert details(tab)["after"] == "gemm on stream 7 (event, inferred)"
    assert ["inferred" in row[-1] for row in rows(tab, "path")] == [True, False]
    assert "inferred wait" in tab.inner_text("#legend")


@pytest.mark.parametrize("by", ["key", "link"])
def test_the_critical_path_is_walked_from_its_end(show, by):
    trace = eventful()
    tab = show(trace)
    path = [task.name for task in trace.critical_path()]
    if by == "key":
        tab.keyboard.press("p")
    else:
        tab.locator("#details dd a").click()
    walked = [selected(tab)]
    for _ in path[1:]:
        if by == "key":
            tab.keyboard.press("p")
        else:
            tab.get_by_role("link", name="previous").click()
        walked.append(selected(tab))
    assert len(path) > 2 and walked == path[::-1]
    for key in "pn":  # It stops at the start.
        tab.keyboard.press(key)
    assert selected(tab) == path[1]


def test_walking_the_critical_path_shows_each_task_whole(show):
    script = Script()
    main = script.stream("main")
    script.task(main, "long", 0, 252_000)
    script.task(main, "brief", 252_000, 252_025)
    tab = show(script.trace)
    tab.keyboard.press("p")
    assert window(tab)[0] > 250_000_000
    tab.keyboard.press("p")
    start, end = window(tab)
    assert (selected(tab), start) == ("long", 0) and end >= 252_000_000


def test_previous_stays_under_the_pointer(show, tmp_path):
    events = [
        launched("first", 0, 10, 100),
        launched("a name that takes several lines " * 5, 2, 110, 500),
        launched("after an inferred wait", 4, 612, 200, stream=8),
        launched("last", 6, 812, 100, stream=8),
    ]
    tab = show(profile_of(tmp_path, *events), size=(700, 720))
    tab.keyboard.press("p")
    box = tab.get_by_role("link", name="previous").bounding_box()
    tags = 0
    for _ in events[1:]:
        assert tab.get_by_role("link", name="previous").bounding_box() == box
        tags += tab.locator("#details .tag").count()
        tab.mouse.click(box["x"] + 5, box["y"] + 5)
    assert (selected(tab), tags) == ("first", 1)


def test_matches_are_listed_and_stepped_through_by_duration(show, tmp_path):
    lengths = [(number * 37) % 250 + 100 for number in range(250)]
    events = [kernel("k", 400 * number, length) for number, length in enumerate(lengths)]
    tab = show(ms.load_trace(write_events(tmp_path / "many.json", events)))
    tab.fill("#search", "k")
    assert [row[-1] for row in rows(tab, "found")] == [f"{each} µs" for each in lengths[:100]]
    tab.get_by_role("link", name="by duration").click()
    tab.get_by_role("button", name="150 more").click()
    assert [row[-1] for row in rows(tab, "found")] == [f"{each} µs" for each in range(349, 149, -1)]
    tab.press("#search", "Enter")
    tab.keyboard.press("Enter")
    assert details(tab)["took"].startswith("348 µs") and tab.inner_text("#matches") == "2 of 250"


def test_search_knows_categories_ranks_streams_and_whole_numbers(show):
    def counts(tab, queries):
        return {query: tab.evaluate("q => page.model.search(q).total", query) for query in queries}

    expected = {"step 1": 3, "step 11": 3, "step 1 matmul": 1, "collective": 12, "talk": 12}
    expected |= {"name:mat": 0, "name:matmul": 12, '"step 7/back"': 1, "(": 36, "[*": 0}
    assert counts(show(training()), expected) == expected
    expected = {"rank 1": 3, "rank 1 collective": 1, "rank 10": 0, "unfinished": 2}
    assert counts(show(eventful()), expected) == expected


@pytest.mark.parametrize("query", ["all-reduce", "allreduce", "All_Reduce", "communication"])
def test_search_finds_a_collective_however_it_is_spelt(show, profile, query):
    for trace, found in [(training(), "12 found"), (profile, "ncclAllReduce")]:
        tab = show(trace)
        tab.fill("#search", query)
        assert found in tab.text_content("#found")


def test_a_prediction_says_that_it_is_one(show):
    tab = show(training().what_if({"gradient": 0.5}))
    assert "instead of the recorded 1.50 ms" in headline(tab, "gradient=0.5").inner_text()


def test_a_page_shows_what_changed_since_an_earlier_trace(browser_tab, tmp_path):
    def run(name, length):
        events = [kernel("<b>gemm</b>", 0, length), kernel("relu", length, 100)]
        return ms.load_trace(write_events(tmp_path / name, events))

    [page] = run("new.json", 300).save(tmp_path / "new.html", before=run("old.json", 100))
    tab = browser_tab
    tab.goto(page.as_uri())
    headline(tab, "The run took 400 µs, against 200 µs before (+100%)").click()
    assert rows(tab, "changes")[0] == ["<b>gemm</b>", "1", "100 µs", "300 µs", "+200 µs", "+200%"]
    tab.get_by_role("link", name="totals").click()
    assert rows(tab, "changes")[0][:4] == ["duration", "200 µs", "400 µs", "+200 µs"]


def test_the_page_opens_on_the_devices_work_if_that_is_a_small_part(show, tmp_path):
    events = [on_host("load", "cpu_op", 0, 1000), kernel("k", 800, 100)]
    tab = show(ms.load_trace(write_events(tmp_path / "late.json", events)))
    assert window(tab) == [790_000, 910_000]
    tab.keyboard.press("0")
    assert window(tab) == [0, 1_000_000]
