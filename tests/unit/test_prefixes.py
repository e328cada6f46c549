from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_guard.policy.prefixes import Boundaries, Numbers, common_start, parse, tagged

MESSAGES = '[{"role": "system", "content": "Be brief."}]'


@pytest.mark.parametrize("must_be_json", [False, True])
def test_json_declares_ids_or_chat(must_be_json):
    messages = [{"role": "system", "content": "Be brief."}]
    assert parse("[5, 0, 7]\n", must_be_json) == [5, 0, 7]
    assert parse(MESSAGES, must_be_json) == {"messages": messages}
    assert parse(f'{{"messages": {MESSAGES}, "tools": []}}', must_be_json) == {"messages": messages, "tools": []}


@pytest.mark.parametrize("text", [" Be\nbrief. ", "[INST] Be brief.", '{"schema": 1}', "42", "[" * 100_000])
def test_anything_else_is_text_unless_the_file_is_named_json(text):
    assert parse(f"{text}\n\n", False) == text
    with pytest.raises(ValueError, match=r"not valid JSON|expected a list"):
        parse(text, True)


@pytest.mark.parametrize("text", ["", " \n", "[-1]", "[16777216]"])
def test_nothing_and_impossible_ids_are_errors(text):
    with pytest.raises(ValueError, match=r"empty|token ids must"):
        parse(text, False)


def test_the_common_start():
    assert common_start([[1, 2, 3, 9], [1, 2, 4, 9], [1, 2, 3]]) == [1, 2]


IDS = st.lists(st.sampled_from([0, 1, 256]), max_size=6)


@given(st.lists(IDS, max_size=5), IDS)
def test_the_boundary_is_the_longest_whole_prefix(prefixes, ids):
    expected = max((len(prefix) for prefix in prefixes if ids[: len(prefix)] == prefix), default=0)
    assert Boundaries(prefixes).of(array("q", ids)) == expected


@given(st.lists(st.sampled_from("abcdef"), max_size=40))
def test_no_number_is_given_to_two_namespaces(names):
    numbers, owners = Numbers(remembered=3, last=12), {}
    for name in names:
        if (number := numbers.of(name)) is not None:
            assert (owners.setdefault(number, name), 1 <= number <= 12) == (name, True)
            assert numbers.of(name) == number


def test_a_namespace_in_use_is_remembered():
    numbers = Numbers(remembered=2)
    assert [numbers.of(name) for name in "abacab"] == [1, 2, 1, 3, 1, 4]


TOKEN, NUMBER = st.integers(-(2**63), 2**63 - 1), st.integers(1, 2**39 - 1)


@given(TOKEN, TOKEN, NUMBER, NUMBER)
def test_no_token_can_imitate_another_tenants_tag_or_a_public_token(mine, theirs, one, other):
    ids = array("q", [5, mine, 6])
    result = tagged(ids, 1, one)
    assert (list(ids), result[0], result[2], result[1] >= 2**24) == ([5, mine, 6], 5, 6, True)
    assert result != tagged(array("q", [5, theirs, 6]), 1, other) or one == other
    assert tagged(ids, 3, one) == ids
