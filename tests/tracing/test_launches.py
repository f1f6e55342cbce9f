"""What other profilers' launch calls tell: who launched a kernel, and what it waited for."""

import pytest

from support.traces import by_name, call, findings, kernel, launched, on_host, profile, streams_of


def frame(name, start, length):
    return on_host(name, start, length, "python_function")


def path_of(trace):
    return [task.name for task in trace.critical_path()]


@pytest.fixture
def model(tmp_path):
    inputs = {"Input Dims": [[8], [4, 8], []], "Input type": ["half", "half", "Scalar"]}
    return profile(
        tmp_path,
        on_host("ProfilerStep#3", 0, 100, "user_annotation"),
        frame("train.py(10): main", 0, 100),
        frame("nn.Module: Block_0", 1, 40),
        frame("net.py(7): forward", 2, 38),
        frame("torch/nn/modules/linear.py(114): forward", 3, 30),
        frame("<built-in function linear>", 4, 28),
        on_host("aten::linear", 5, 26),
        on_host("aten::t", 6, 4),
        on_host("aten::addmm", 10, 20, **inputs),
        launched("gemm", 10, 20, 30),
        launched("epilogue", 29, 50, 5, taking=1),
        on_host("aten::relu", 45, 10, thread=100),
        launched("relu", 47, 55, 7, thread=100),
        on_host("replay", 60, 10, "user_annotation"),
        call("cudaGraphLaunch", 61, 2, correlation=5),
        kernel("node", 70, 1, correlation=5),
        kernel("other node", 71, 2, correlation=5),
    )


def test_a_kernel_has_the_op_module_line_and_shapes_around_its_launch(model):
    for task in by_name(model)["gemm"], by_name(model)["epilogue"]:
        assert task.span == "ProfilerStep#3/Block_0/aten::linear/aten::addmm"
        assert (task.source, task.shapes) == ("net.py(7): forward", "half[8], half[4, 8]")
    relu = by_name(model)["relu"]
    assert (relu.span, relu.source, relu.step) == ("aten::relu", "", "ProfilerStep#3")


def test_all_the_kernels_of_a_graph_have_its_launch(model):
    for task in by_name(model)["node"], by_name(model)["other node"]:
        assert (task.span, task.source) == ("ProfilerStep#3/replay", "train.py(10): main")
        assert task.submitted_us == 61


def test_time_is_grouped_by_op_and_by_line(model):
    summary = model.summary()
    ops, lines = (
        [(each.name, each.tasks, each.total_us) for each in groups]
        for groups in (summary.top_ops, summary.top_lines)
    )
    assert ops == [("aten::addmm", 2, 35), ("aten::relu", 1, 7)]
    assert lines == [("net.py(7): forward", 2, 35), ("train.py(10): main", 2, 3)]


def test_an_older_profile_has_the_stack_in_its_ops(tmp_path):
    stack = {"Call stack": "torch/nn/functional.py(5): relu;net.py(9): forward;run.py(1): <module>"}
    trace = profile(tmp_path, on_host("aten::relu", 0, 9, **stack), launched("relu", 1, 5, 1))
    assert trace.tasks()[0].source == "net.py(9): forward"


def numbered(name, start, length, number, thread=99, backward=False, **args):
    args |= {"Sequence number": number, "Fwd thread id": int(backward)}
    return on_host(name, start, length, thread=thread, **args)


def backward_op(start, number):
    """The engine's slice around an op, each of which launches a kernel."""
    return (
        numbered("autograd::engine::evaluate_function: MmBackward0", start, 20, number, 100, True),
        numbered("MmBackward0", start + 1, 10, number, 100, True),
        *launched(f"gradient {start}", start + 2, start + 5, 1, thread=100),
        *launched(f"sum {start}", start + 15, start + 18, 1, thread=100),
    )


def lines_of(trace):
    return {name: task.source for name, task in by_name(trace).items()}


def test_a_backward_kernel_has_the_line_of_the_last_forward_op_with_its_number(tmp_path):
    trace = profile(
        tmp_path,
        (frame("net.py(1): prepare", 0, 9), numbered("aten::detach", 1, 5, 0)),
        (frame("net.py(2): first", 10, 9), numbered("aten::mm", 11, 5, 0)),
        numbered("aten::mm", 21, 5, 1, **{"Call stack": "net.py(3): second"}),
        *(backward_op(start, number) for start, number in [(100, 1), (200, 0), (300, 7)]),
    )
    assert lines_of(trace) == {
        "gradient 100": "net.py(3): second", "sum 100": "net.py(3): second",
        "gradient 200": "net.py(2): first", "sum 200": "net.py(2): first",
        "gradient 300": "", "sum 300": "",
    }  # fmt: skip
    assert [op.name for op in trace.summary().top_ops if "Backward" not in op.name] == []


@pytest.mark.parametrize(("has_flow", "line"), [(True, "net.py(2): first"), (False, "")])
def test_only_a_flow_tells_apart_the_numbers_of_two_threads(tmp_path, has_flow, line):
    flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": 1, "pid": 99}
    trace = profile(
        tmp_path,
        (frame("net.py(2): first", 10, 9), numbered("aten::mm", 11, 5, 4)),
        on_host("load.py(5): other", 20, 9, "python_function", thread=98),
        numbered("aten::mul", 21, 5, 4, thread=98),
        backward_op(100, 4),
        ({**flow, "ph": "f", "tid": 100, "ts": 101}, {**flow, "ph": "s", "tid": 99, "ts": 11})
        * has_flow,
    )
    assert lines_of(trace) == {"gradient 100": line, "sum 100": line}


def test_the_users_own_backward_function_keeps_its_line(tmp_path):
    trace = profile(
        tmp_path,
        (frame("net.py(2): forward", 10, 9), numbered("Mine", 11, 5, 0)),
        on_host("train.py(9): main", 90, 50, "python_function", thread=100),
        on_host("net.py(6): backward", 102, 5, "python_function", thread=100),
        backward_op(100, 0),
    )
    assert lines_of(trace) == {
        "gradient 100": "net.py(6): backward",
        "sum 100": "net.py(2): forward",
    }


def test_time_inside_a_launch_call_is_the_hosts(tmp_path):
    trace = profile(
        tmp_path, launched("first", 0, 1, 9), launched("conv", 20, 9000, 10, taking=8990)
    )
    assert streams_of(trace)["stream 7"].idle_by_reason_us == {"host": 8991}
    assert trace.summary().critical_path.gaps_us == {"host": 8991}
    finding = findings(trace)["slow_launch"]
    assert "8.98 ms inside one cudaLaunchKernel" in finding.text
    assert finding.task == by_name(trace)["conv"].id


@pytest.mark.parametrize("unresolved", [False, True])
def test_a_wait_that_is_not_recorded_is_inferred_and_marked(tmp_path, unresolved):
    wait = {"wait_on_stream": -1, "wait_on_cuda_event_record_corr_id": -1}
    trace = profile(
        tmp_path,
        launched("backward", 0, 5, 195),
        launched("ncclAllReduce", 10, 204, 100, stream=8),
        launched("launched later", 20, 25, 178, stream=9),
        launched("update", 30, 306, 10),
        (kernel("Stream Wait Event", 8, 1, 8, "cuda_sync", **wait),) * unresolved,
    )
    tasks = by_name(trace)
    assert path_of(trace) == ["backward", "ncclAllReduce", "update"]
    assert tasks["ncclAllReduce"].after == {tasks["backward"].id: "event"}
    assert tasks["ncclAllReduce"].inferred == [tasks["backward"].id]
    assert tasks["ncclAllReduce"].waits_us == {"event": 190, "unknown": 4}
    assert "3 tasks (2 links inferred)" in str(trace.summary())


def test_a_task_that_ended_long_before_another_started_was_not_waited_for(tmp_path):
    trace = profile(tmp_path, launched("a", 0, 5, 95), launched("b", 10, 400, 10, stream=8))
    assert by_name(trace)["b"].after == {}


def test_the_path_goes_through_what_the_host_synchronized_with(tmp_path):
    trace = profile(
        tmp_path,
        launched("awaited", 0, 5, 95),
        launched("bystander", 2, 5, 115, stream=9),
        call("cudaStreamSynchronize", 10, 92),
        launched("next", 130, 131, 10, stream=8),
    )
    awaited, following = trace.critical_path()
    assert (awaited.name, following.name, following.inferred) == ("awaited", "next", [awaited.id])
