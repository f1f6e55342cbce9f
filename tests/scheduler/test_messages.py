"""What arrives from another rank is plain data, whatever it says that it is."""

import pickle
import sys

import msgspec
import pytest

import millstream as ms
from millstream.scheduler.transports.remote import errors, messages


class Refused(Exception):
    """Its constructor takes other arguments than it passes on, and counts its calls."""

    made = 0

    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status
        Refused.made += 1


def arrive(described):
    _, message = messages.decode(messages.encode((0, messages.Failed(False, 0.0, described))))
    return errors.rebuild(message.error, 3)


def raised(error):
    try:
        raise error
    except BaseException:
        return error


@pytest.mark.parametrize(
    "error",
    [
        ValueError("text", 1, 2.5, None, True, b"\xff", [1, (2, {"three": 3})]),
        KeyError(("a", 1)),
        FileNotFoundError(2, "No such file", "weights.npy"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ms.ShapeError("no"),
        SystemExit(4),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_class_arguments_notes_and_traceback(error):
    error.add_note("In step 7.")
    found = arrive(errors.describe(raised(error)))
    assert (type(found), found.args, str(found)) == (type(error), error.args, str(error))
    assert found.__notes__ == ["In step 7."]
    assert "on rank 3" in str(found.__cause__)
    assert "in raised" in str(found.__cause__)


def test_no_constructor_runs_and_what_is_not_plain_comes_as_text():
    described = errors.describe(ExceptionGroup("two", [Refused(status=503), KeyError(range(3))]))
    made = Refused.made
    refused, key_error = arrive(described).exceptions
    assert (type(refused), refused.status, Refused.made) == (Refused, 503, made)
    assert key_error.args == ("range(0, 3)",)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("this", "Error"),
        ("builtins", "print"),
        ("builtins", "dict"),
        (__name__, "raised.<locals>.E"),
    ],
)
def test_any_name_but_an_imported_exception_class_gives_a_collective_error(module, name, capsys):
    described = errors.describe(ValueError("the cause"))
    found = arrive(msgspec.structs.replace(described, module=module, name=name))
    assert type(found) is ms.CollectiveError
    assert "Rank 3 raised ValueError: the cause" in str(found)
    assert "this" not in sys.modules
    assert capsys.readouterr().out == ""


def test_a_pickle_is_no_message():
    with pytest.raises(msgspec.DecodeError):
        messages.decode(pickle.dumps((0, messages.Bye())))


@pytest.mark.parametrize(
    "message",
    [
        messages.Left({("group", 1): 4}),
        messages.Enter(2, [(0, b"header", None), (1, b"", [b"input"])]),
        messages.Broken("group", "A name with \udcff.", [("key", 3)]),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(message):
    assert messages.decode(messages.encode((5, message))) == (5, message)
