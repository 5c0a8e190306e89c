"""`--environment openenv:URL` on loopback: a stand-in server, and OpenEnv's if it is installed."""

import json
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from pydantic import BaseModel, ValidationError

import objectives_core as oc
from objectives_openenv import OpenEnv
from tiny import make_tokenizer

websocket_server = pytest.importorskip("websockets.sync.server")
TOKENIZER = make_tokenizer()
SESSIONS = 4


class Guess(BaseModel):
    number: int
    metadata: dict = {}


def outcome(number, guess):
    if guess == 13:
        raise RuntimeError("unlucky")
    hint = "Guess." if guess is None else "Higher." if guess < number else "Lower."
    won = guess == number
    return {"hint": hint, "metadata": {"answer": number}}, won or None, won


@contextmanager
def stand_in(listener, sessions):
    def reply(state, message):
        try:
            is_step = message["type"] == "step"
            state |= {} if is_step else message["data"]
            result = outcome(state["number"], Guess(**message["data"]).number if is_step else None)
        except ValidationError as error:
            return "error", {"code": "VALIDATION_ERROR", "errors": error.errors()}
        except RuntimeError as error:
            return "error", {"code": "EXECUTION_ERROR", "message": str(error)}
        return "observation", dict(zip(("observation", "reward", "done"), result, strict=True))

    def serve(connection):
        if not places.acquire(blocking=False):
            full = {"code": "CAPACITY_REACHED", "message": "Server at capacity."}
            return connection.send(json.dumps({"type": "error", "data": full}))
        sessions.opened.append(state := {})
        for message in map(json.loads, connection):
            if message["type"] == "close" or message["data"].get("number") == "hang up":
                break
            kind, data = reply(state, message)
            connection.send(json.dumps({"type": kind, "data": data}))
        sessions.closed.append(state)
        places.release()

    def schema(connection, request):
        text = json.dumps({"action": Guess.model_json_schema()})
        return None if request.path == "/ws" else connection.respond(200, text)

    places = threading.Semaphore(SESSIONS)
    with websocket_server.serve(serve, sock=listener, process_request=schema) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield


@contextmanager
def real(listener, sessions):
    core, uvicorn = pytest.importorskip("openenv.core"), pytest.importorskip("uvicorn")

    class Action(core.Action):
        number: int

    class Observation(core.Observation):
        hint: str

    class Game(core.Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = core.State()

        def reset(self, number=None):
            sessions.opened.append(self)
            self.number = number
            return self.step(SimpleNamespace(number=None))

        def step(self, action):
            fields, reward, done = outcome(self.number, action.number)
            return Observation(**fields, reward=reward, done=done)

        def close(self):
            sessions.closed.extend([self] if self in sessions.opened else [])

    app = core.create_fastapi_app(Game, Action, Observation, max_concurrent_envs=SESSIONS)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    yield
    server.should_exit = True
    thread.join()


@pytest.fixture(params=[stand_in, real])
def server(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        sessions = SimpleNamespace(url=url, opened=[], closed=[])
        with request.param(listener, sessions):
            yield sessions


class Says(oc.Sampler):
    def __init__(self, *turns):
        self.turns = turns

    def generate(self, requests):
        numbers = (TOKENIZER.decode(r.prompt).count("<im>assistant") - 1 for r in requests)
        return [oc.Sample(TOKENIZER.encode(self.turns[number] + "</s>")) for number in numbers]


@pytest.fixture
def play(train):
    def run(environment, *turns, group=2):
        rows = [{"prompt": "Play. ", "number": 5}, {"prompt": "Play. ", "number": 3}]
        options = {"set": {"num_generations": group}, "max_turns": len(turns), "steps": 2}
        run = train("grpo", data=rows, environment=environment, sampler=Says(*turns), **options)
        lines = map(json.loads, (run.output / "completions.jsonl").read_text().splitlines())
        return {line["row"]: line for line in lines}

    return run


def contents(messages):
    return [message["content"] for message in messages]


def test_each_episode_plays_in_its_own_session_and_closes_it(server, play):
    episodes = play(f"openenv:{server.url}", "many", "3", " 5\n")
    assert contents(episodes[1]["prompt"]) == ["Play. Guess."]
    many, refusal, *rest = contents(episodes[1]["messages"])
    assert refusal.startswith("Error: number: Input should be a valid integer")
    assert rest == ["3", "Higher.", " 5\n"]
    assert contents(episodes[2]["messages"]) == [many, refusal, "3"]
    assert [episode["reward/openenv"] for episode in episodes.values()] == [1, 1]
    assert len(server.opened) == len(server.closed) == 2 * SESSIONS


@pytest.mark.parametrize(
    ("turn", "group", "said"), [("13", 2, "step.*unlucky"), ("5", 3, "reset.*max_concurrent_envs")]
)
def test_a_server_error_stops_the_run(server, play, turn, group, said):
    with pytest.raises(oc.TrainingError, match=f"openenv failed on row.*{said}"):
        play(f"openenv:{server.url}", turn, group=group)
    assert len(server.opened) == len(server.closed) == SESSIONS


@pytest.mark.parametrize("server", [stand_in], indirect=True)
def test_a_lost_connection_is_not_opened_again(server, play):
    with pytest.raises(oc.TrainingError, match="ConnectionClosed"):
        play(f"openenv:{server.url}", "hang up", "5")
    assert len(server.opened) == SESSIONS


@pytest.mark.parametrize("server", [stand_in], indirect=True)
def test_a_subclass_changes_the_mapping(server, play, tmp_path):
    (tmp_path / "tally.py").write_text(
        "from objectives_openenv import OpenEnv\n"
        "class Tally(OpenEnv):\n"
        "    def to_action(self, text): return {'number': text.index('.')}\n"
        "    def to_text(self, observation): return observation['hint'][0]\n"
    )
    episode = play(f"{tmp_path / 'tally.py'}:Tally:{server.url}", "|", "|.", "|||||.")[1]
    assert contents(episode["messages"])[1::2] == ["Error: substring not found", "H"]
    assert episode["reward"] == 1


@pytest.mark.parametrize("server", [stand_in], indirect=True)
def test_several_fields_are_json(server):
    environment = OpenEnv(server.url)
    environment.action_fields |= {"note": {"type": "string"}}
    assert environment.to_action(' {"number": 1}') == {"number": 1}
    for text in ("1", "[" * 10**5, '{"note": "\\ud800"}'):
        with pytest.raises(ValueError, match="a JSON object with number, note"):
            environment.to_action(text)
    assert environment.to_text({"a": "é", "b": 1, "metadata": {}}) == '{"a": "é", "b": 1}'


def test_a_server_that_is_down_is_refused_at_the_start(play):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # It does not listen.
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(oc.UsageError, match="No OpenEnv server answers"):
            play(f"openenv:http://{address}", "1")
        with pytest.raises(oc.UsageError, match="must start with http"):
            play(f"openenv:{address}", "1")
