import collections
import json

import numpy as np
import pytest

import millstream as ms
from millstream.cli import main
from millstream.demo.corpus import MOST_SYMBOLS, Corpus, read_text
from millstream.demo.model import Model

TEXT = "Le café “noir” coûte 3 €.\nEt voilà — déjà fini.\n"


@pytest.fixture
def demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        assert main(["demo", "--json", *map(str, args)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_it_learns_more_than_frequencies_and_alike_on_any_number_of_ranks(demo):
    one, two, three = (demo("--steps", 60, "--ranks", ranks) for ranks in (1, 2, 3))
    assert two["last_loss"] < two["unigram_entropy"] < two["first_loss"]
    assert one["last_loss"] == pytest.approx(two["last_loss"], abs=1e-4)
    assert one["last_loss"] == pytest.approx(three["last_loss"], abs=1e-4)


def test_each_rank_records_its_step_once(demo):
    before = Model.step.recordings
    demo("--steps", 10, "--ranks", 2)
    assert Model.step.recordings - before == 2


def test_the_trace_shows_each_bucket_reduced_beside_the_backward_pass(demo):
    (path,) = demo("--steps", 2, "--trace", "run.json")["traces"]
    with open(path) as file:
        events = [event for event in json.load(file)["traceEvents"] if event["ph"] == "X"]
    tracks = collections.defaultdict(list)
    for event in events:
        tracks[event["name"]].append((event["pid"], event["tid"]))
    assert tracks["atomic_clean"] and tracks["scatter_add"]
    assert len(set(tracks["all_reduce"]) - set(tracks["scatter_add"])) >= 2
    assert len(tracks["all_reduce"]) >= 2 * 2 * 3
    assert {task.rank for task in ms.load_trace(path).tasks()} == {0, 1}


def test_it_shows_progress_and_a_sample_and_ends_by_naming_its_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("abc ")
    assert main(["demo", "short.txt", "--steps", "30"]) == 0
    out, err = capsys.readouterr()
    assert "step 30/30" in err
    assert "abc abc abc" in out
    assert (tmp_path / out.split()[-1]).read_text(encoding="utf-8").lower().startswith("<!doctype")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_a_text_is_read_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (np.random.default_rng(0).bytes(1000), "not a text file"),
        (np.arange(300, dtype="<u2").tobytes(), "not a text file"),
        (bytes(64), "not a text file"),
        (None, "No such file"),
    ],
    ids=["empty", "blank", "noise", "numbers", "zeros", "missing"],
)
def test_a_file_that_is_no_text_gets_one_line(tmp_path, capsys, content, message):
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "input.txt" in err
    assert message in err


def test_a_large_alphabet_keeps_its_common_characters():
    rare = "".join(map(chr, range(0x4E00, 0x4E00 + 2 * MOST_SYMBOLS)))
    corpus = Corpus.of("aab" + rare)
    assert len(corpus.alphabet) == MOST_SYMBOLS + 1
    assert "".join(corpus.alphabet[each] for each in corpus.ids[:3]) == "aab"
    assert corpus.ids[-1] == MOST_SYMBOLS
