import json

import pytest

from preflight.checks.core import ProbeError
from preflight.runner.control.messages import Reply, encode, read_reply

LIKE_A_REPLY = {"answer": 1, "error": None}


@pytest.mark.parametrize("answer", [None, 0, "", "nœud", [], LIKE_A_REPLY, json.dumps(LIKE_A_REPLY)])
def test_an_answer_stays_json(answer):
    assert json.loads(read_reply(encode(Reply(answer=answer)).encode())) == answer


def test_an_error_that_quotes_a_reply_is_still_an_error():
    error = ProbeError(rank=3, kind="raised", message="no", stack=encode(Reply()))
    assert read_reply(encode(Reply(error=error)).encode()) == error
