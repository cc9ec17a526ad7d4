import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

from plait import AsyncLLM, CheckpointError, EngineDeadError, SamplingParams
from plait.config.options import Options
from plait.engine.client import EngineProcess
from plait.engine.messages import Channel, FromEngine, Start, SupplyTokenizer
from support.places import POCKET
from support.servers import PLAIT, SMALL, Server, eventually, has_ended

pytestmark = pytest.mark.slow

ENDLESS = dict(model="m", prompt="Later", max_tokens=30000, extra_body={"ignore_eos": True})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
@pytest.mark.parametrize("loaded", [True, False], ids=["serving", "loading"])
def test_a_signal_leaves_no_process_behind(number, loaded):
    with Server(POCKET, "--drain-seconds", "1", wait=loaded) as server:
        children = eventually(server.children)
        if loaded:
            stream = server.client.completions.create(**ENDLESS, n=32, stream=True)
            next(stream)
        # As a terminal does on Ctrl-C: to the whole group, which this test started.
        os.killpg(server.process.pid, number)
        if loaded and number != signal.SIGKILL:
            with pytest.raises(openai.APIError, match="engine"):
                list(stream)
        server.process.wait(60)
        eventually(lambda: all(map(has_ended, children)))
        assert "Traceback" not in server.log


def test_an_engine_that_finds_its_front_gone_as_it_sends_leaves_quietly():
    ours, theirs = socket.socketpair()
    small = Options(device="cpu", cache_memory=64 << 20)
    with ours, theirs:
        # Sends now fail, while the engine's reader still sees an open connection.
        ours.shutdown(socket.SHUT_RD)
        channel = Channel(os.dup(ours.fileno()), FromEngine)
        channel.send(Start(str(POCKET), small))
        channel.send(SupplyTokenizer("", []))
        command = [sys.executable, "-m", "plait.worker", str(theirs.fileno())]
        ended = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr


def test_an_engine_that_ends_before_it_gets_the_tokenizer_still_says_why(tmp_path):
    with closing(EngineProcess(str(tmp_path), Options(device="cpu"))) as engine:
        eventually(lambda: has_ended(psutil.Process(engine.pid)))
        engine.supply_tokenizer("{}", [])
        with pytest.raises(CheckpointError, match=r"config\.json"):
            engine.wait_until_ready()


def test_when_the_engine_dies_open_requests_fail_and_the_server_exits():
    with Server(POCKET) as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.client.completions.create, **ENDLESS)
        stream = server.client.completions.create(**ENDLESS, stream=True)
        eventually(lambda: server.cache()["running_requests"] == 2)
        server.children()[0].kill()
        with pytest.raises(openai.APIError, match="killed by signal 9"):
            list(stream)
        with pytest.raises(openai.InternalServerError, match="killed by signal 9"):
            whole.result()
        assert server.process.wait(60) == 1
        assert "plait: error: The engine process was killed by signal 9" in server.log


def test_stalled_clients_let_a_stopping_server_exit_quietly():
    large = dict(prompt="Later", max_tokens=64, n=16, logprobs=20, ignore_eos=True, stream=True)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with Server(POCKET) as server, socket.socket() as upload, socket.socket() as unread:
        # Or loopback would buffer the whole reply.
        unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        unread.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        body = json.dumps(large)
        address = "127.0.0.1", server.http.base_url.port
        unread.connect(address)
        unread.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: server.cache()["generated_tokens"] == 16 * 64)
        upload.connect(address)
        upload.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body[:9]}".encode())
        server.cache()
        server.children()[0].kill()
        assert server.process.wait(60) == 1
        status, _, content = upload.makefile("rb").read().partition(b"\r\n\r\n")
        assert "Traceback" not in server.log
        assert status.startswith(b"HTTP/1.1 503")
        assert "stopping" in json.loads(content)["error"]["message"]
        assert "status=503" in server.log and "status=499" in server.log


def test_a_frozen_engine_fails_health_and_is_ended_but_a_long_step_is_not():
    flags = "--stall-timeout", "9", "--max-batch-tokens", "16384", "--device", "cpu"
    with Server(POCKET, *flags, "--cache-memory", "512MiB") as server, ThreadPoolExecutor() as pool:
        (engine,) = server.children()
        long = pool.submit(server.client.completions.create, model="m", prompt=[5] * 8000)
        # Pauses stretch its one step, as a slower machine would.
        for _ in range(10):
            engine.suspend()
            time.sleep(0.25)
            engine.resume()
            time.sleep(0.25)
            assert server.http.get("/health").status_code == 200
        long.result()

        stream = server.client.completions.create(**ENDLESS, stream=True)
        next(stream)
        engine.suspend()
        eventually(lambda: "no progress" in server.http.get("/health").text)
        assert "plait_engine_up 0" in server.http.get("/metrics").text
        with pytest.raises(openai.APIError, match="no progress for 9 s"):
            list(stream)
        assert server.process.wait(60) == 1 and has_ended(engine)


def test_async_llm_streams_aborts_and_closes():
    question = [{"role": "user", "content": "Count from 3 to 9."}]
    how = dict(chat_template_kwargs={"enable_thinking": False})

    async def count():
        params = SamplingParams(temperature=0, max_tokens=60)
        return [output async for output in llm.chat(question, params, **how)]

    async def leave_early():
        async for _ in llm.generate("Later", SamplingParams(max_tokens=None, ignore_eos=True)):
            assert (await llm.cache_stats())["running_requests"] == 1
            break
        for _ in range(500):
            if not (await llm.cache_stats())["running_requests"]:
                return True
        return False

    before = set(psutil.Process().children())
    with AsyncLLM(POCKET, cache_memory="256MiB", max_batch_size=4) as llm:
        (engine,) = set(psutil.Process().children()) - before
        for _ in range(2):
            outputs = asyncio.run(count())
            assert "".join(o.outputs[0].text_diff for o in outputs) == outputs[-1].outputs[0].text
            assert outputs[-1].outputs[0].text == "3, 4, 5, 6, 7, 8, 9."
            assert [o.finished for o in outputs] == [False] * (len(outputs) - 1) + [True]
        assert outputs[-1].num_cached_tokens == len(outputs[-1].prompt_token_ids) - 1
        assert asyncio.run(leave_early())
    assert has_ended(engine)
    with pytest.raises(EngineDeadError):
        asyncio.run(count())


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [*PLAIT, "serve", POCKET, "--port", port, *SMALL]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith(f"plait: error: Cannot listen on 127.0.0.1 port {port}")
