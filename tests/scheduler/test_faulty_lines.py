"""A mistake in a hook is put at its own line, under the user's frames alone."""

import inspect
import math
import traceback

import pytest

import cascade


def divides(request, instance, state):
    total = 0.0
    for round_ in range(3):
        total += round_
    if total > 0:
        total /= request.generated_tokens  # here
    return 0, total


def reaches_too_far(request, instance, _):
    place = 10**6
    value = request.extra[place]  # here
    return 0, value + 1


def gives_nan(request, instance, state):
    if request.index == 1:
        return 0, math.nan  # here
    return 0, 1.0


def misspells_a_field(request, instance, state):
    group = 0
    return group, request.dedline_s  # here


def misspells_a_name(request, instance, state):
    key = deadline + 1  # here  # noqa: F821
    return 0, key


def gives_one_number(request, instance, state):
    key = request.deadline_s
    return key + 1  # here


@cascade.plain_python
def lacks_a_key(request, instance, state):
    weights = {0: 1.0}
    weight = weights[request.index]  # here
    return 0, weight


@pytest.mark.parametrize(
    "hook", [divides, reaches_too_far, gives_nan, misspells_a_field, misspells_a_name, gives_one_number, lacks_a_key]
)
def test_the_faulty_line_is_named_and_only_the_users_frames_are_shown(hook, table_trace):
    source, first = inspect.getsourcelines(hook)
    ((line, text),) = ((at, text.strip()) for at, text in enumerate(source, first) if "# here" in text)
    scenario = cascade.Scenario(trace=table_trace((0, 9, 2), (1, 9, 2)))

    def attempt():
        cascade.register_policy("faulty", cascade.Policy(order=hook))
        cascade.compare(scenario, ["faulty"])

    with pytest.raises(cascade.CascadeError) as raised:
        attempt()
    assert f"(line {line} of test_faulty_lines.py)" in str(raised.value)
    assert str(raised.value).endswith(f"The line is: {text}")
    printed = "".join(traceback.format_exception(raised.value))
    assert printed.count('File "') == printed.count(f'File "{__file__}"')
    assert all("test_faulty_lines.py" in each for each in raised.value._render_traceback_())


def test_a_warning_points_to_the_users_line():
    with pytest.warns(cascade.CascadeWarning, match="no effect") as caught:
        cascade.simulate(cascade.Scenario(duration_s=1, accepted_tokens=2))
    assert [warning.filename for warning in caught] == [__file__]
