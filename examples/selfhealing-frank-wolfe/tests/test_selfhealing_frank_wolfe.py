from selfhealing.testing import assert_conforms


def test_it_conforms():
    assert_conforms("attack", "frank-wolfe")
