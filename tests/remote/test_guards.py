"""Peers that may not join, or that break the protocol, while a good actor goes on."""

import json
import stat
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces

from compressed_replay.remote import Actor, TurnedAwayError, Uplink, make_credentials
from compressed_replay.remote.exact import ExactEncoder
from compressed_replay.remote.greeting import Terms
from compressed_replay.remote.protocol import NUMBER, Kind, pack_json
from compressed_replay.remote.security import Endpoint

from .test_messages import SCHEMA, some_clips
from .world import SPACES, connect, framed, learn_beside, listening, model, read_until, send, sending, stored_ticks

HELLO = framed(Kind.HELLO, pack_json(**Terms(*SPACES, None, "").described(), name="test", deadline=False))


def exact(count=1, **columns):
    encoder, (clip, *_) = ExactEncoder(SCHEMA), some_clips()
    for name, value in columns.items():
        SCHEMA.structured(clip.records)[SCHEMA.link_names[0] if name == "link0" else name][0] = value
    return b"".join(framed(Kind.EXACT, NUMBER.pack(1) + encoder.encode(clip)) for _ in range(count))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (lambda: b"GET / HTTP/1.1\r\n\r\n", "no message of kind 71"),
        (lambda: framed(Kind.HELLO, b"[]"), "malformed"),
        (lambda: framed(Kind.HELLO | 0x80, bytes(10_000)) * 2, "over 16,384 bytes"),
        (lambda: framed(Kind.HELLO, pack_json(protocol="99")), "same release"),
        (exact, "no message of kind 3"),
        (lambda: HELLO + HELLO, "no message of kind 2"),
        (lambda: HELLO + framed(Kind.ACK, NUMBER.pack(10**6)), "more was acknowledged"),
        (lambda: HELLO + framed(Kind.EXACT, bytes(40)), "malformed"),
        (lambda: HELLO + exact(actions=3), "outside Discrete(3)"),
        (lambda: HELLO + exact(rewards=np.inf), "not a finite number"),
        (lambda: HELLO + exact(link0=500), "do not fit its frames"),
        (lambda: HELLO + exact(9, actions=3), "too many clips"),
        (lambda: b"", "stalled"),
        (lambda: HELLO, "stalled"),
    ],
)
def test_a_bad_peer_is_told_why_and_training_goes_on(data, reason):
    message = data()

    def misbehave():
        with connect(learner) as connection:
            connection.sendall(message)
            return json.loads(read_until(connection, Kind.BYE))["reason"]

    with listening(timeout=1 if reason == "stalled" else 60) as learner:
        told, _ = learn_beside(learner, misbehave, sending(learner.address, range(1000, 1100)))
    assert reason in told
    assert learner.stats()["turned_away"] >= 1
    assert stored_ticks(learner.model.replay_buffer) == list(range(1000, 1100))


def test_an_actor_that_differs_is_told_how():
    with listening(task="Pong") as learner:
        with pytest.raises(TurnedAwayError, match=r"task .*Breakout.* learner has .*Pong"):
            sending(learner.address, range(5), task="Breakout")()
        with pytest.raises(TurnedAwayError, match="same policy"):
            Actor(model(policy_kwargs={"net_arch": [4]}), learner.address, task="Pong").run()
        with (
            pytest.raises(TurnedAwayError, match=r"Discrete\(4\).*Discrete\(3\)"),
            Uplink(SPACES[0], spaces.Discrete(4), learner.address, task="Pong") as link,
        ):
            send(link, range(5))


def test_an_actor_too_many_gets_in_when_another_leaves(caplog):
    with listening(max_actors=1) as learner:
        first = connect(learner)
        first.sendall(HELLO)
        read_until(first, Kind.STATUS)

        def leave():
            while not learner.stats()["turned_away"]:
                time.sleep(0.02)
            first.close()

        learn_beside(learner, leave, sending(learner.address, range(1, 50)))
    assert "max_actors" in caplog.text
    assert len(stored_ticks(learner.model.replay_buffer)) == 49


@pytest.mark.parametrize("address", ["0.0.0.0:7420", "192.0.2.1:7420", "[::]:7420", "learner.example"])
def test_only_loopback_goes_without_credentials(address):
    for role in ("actor", "learner"):
        with pytest.raises(ValueError, match="need credentials"):
            Endpoint.parse(address, None, role)


def test_addresses_are_read_as_people_type_them():
    typed = ["localhost", " LOCALHOST:7420 ", "tcp://127.0.0.1:7420/", "[::1]:80"]
    assert [str(Endpoint.parse(each, None, "actor")) for each in typed] == ["127.0.0.1:7420"] * 3 + ["[::1]:80"]
    for bad in ("7420", ":7420", "localhost:port", "localhost:99999", 7420):
        with pytest.raises(ValueError, match="host:port"):
            Endpoint.parse(bad, None, "actor")


def test_tls_admits_only_the_holders_of_one_folders_credentials(tmp_path, caplog):
    (own_learner, own_actor), (_, other_actor) = make_credentials(tmp_path / "a"), make_credentials(tmp_path / "b")
    assert sys.platform == "win32" or stat.S_IMODE(own_actor.stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        make_credentials(tmp_path / "a")
    with pytest.raises(ValueError, match=r"not the learner\.pem"):
        listening(credentials=own_actor)
    # An actor that trusts the learner, but whose own certificate is from elsewhere.
    authority = "-----BEGIN" + own_actor.read_text().rpartition("-----BEGIN")[2]
    (tmp_path / "mixed.pem").write_text(other_actor.read_text() + authority)
    (tmp_path / "posing.pem").write_text(own_actor.read_text().replace("replay actor", "replay learner"))

    with listening(credentials=own_learner) as learner:
        with pytest.raises(TurnedAwayError, match="certificate"):
            sending(learner.address, range(100, 105), credentials=other_actor)()
        for credentials in (None, tmp_path / "mixed.pem"):
            with pytest.raises(ConnectionError, match="credentials from one folder"):
                sending(learner.address, range(100, 105), credentials=credentials, patience=0)()
        learn_beside(learner, sending(learner.address, range(1, 50), credentials=tmp_path / "a"))
    assert stored_ticks(learner.model.replay_buffer) == list(range(1, 50))
    assert "TLS handshake failed" in caplog.text
    with listening(credentials=tmp_path / "posing.pem") as learner, pytest.raises(TurnedAwayError, match="purpose"):
        sending(learner.address, range(5), credentials=own_actor)()
