"""`plait generate` and `plait chat`."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import sys
from typing import TYPE_CHECKING, Any

import msgspec

from plait.cli.flags import add_options, options_from, positive
from plait.errors import RequestError

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator

    from plait.frontend.async_llm import AsyncLLM
    from plait.frontend.outputs import CompletionOutput, RequestOutput
    from plait.frontend.params import SamplingParams

_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "seed": int}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    generate = commands.add_parser("generate", help="stream the reply to one prompt")
    chat = commands.add_parser("chat", help="talk to a model in the terminal")
    for parser, run in ((generate, _generate), (chat, _chat)):
        add_options(parser)
        parser.set_defaults(run=run)
        parser.add_argument("--system", metavar="TEXT", help="a system message")
        parser.add_argument("--no-thinking", action="store_true", help="ask for no reasoning")
        parser.add_argument("--max-tokens", type=positive, help="default: until the model stops")
        parser.add_argument("--stop", action="append", metavar="TEXT", help="end at this text")
        for name, kind in _SAMPLING.items():
            default = "random" if name == "seed" else "the model's"
            parser.add_argument(
                f"--{name.replace('_', '-')}", type=kind, help=f"default: {default}"
            )
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - for standard input")
    generate.add_argument("--raw", action="store_true", help="continue the text: no chat template")


def _open(args: argparse.Namespace) -> tuple[AsyncLLM, SamplingParams]:
    from plait.frontend.async_llm import AsyncLLM
    from plait.frontend.params import SamplingParams

    params = SamplingParams(
        **{name: getattr(args, name) for name in (*_SAMPLING, "max_tokens", "stop")}
    )
    return AsyncLLM(args.model, **msgspec.structs.asdict(options_from(args))), params


def _opening(args: argparse.Namespace) -> list[dict[str, Any]]:
    return [{"role": "system", "content": args.system}] if args.system else []


def _variables(args: argparse.Namespace) -> dict[str, Any]:
    return {"enable_thinking": False} if args.no_thinking else {}


async def _show(outputs: AsyncGenerator[RequestOutput, None]) -> CompletionOutput:
    async with contextlib.aclosing(outputs):
        async for output in outputs:
            print(output.outputs[0].text_diff, end="", flush=True)
    print()
    return output.outputs[0]


def _generate(args: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    llm, params = _open(args)
    with llm:
        if args.raw or not llm.maker.tokenizer.chat_template:
            outputs = llm.generate(prompt, params)
        else:
            messages = [*_opening(args), {"role": "user", "content": prompt}]
            outputs = llm.chat(messages, params, chat_template_kwargs=_variables(args))
        asyncio.run(_show(outputs))


def _chat(args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)

    llm, params = _open(args)
    messages, interactive = _opening(args), sys.stdin.isatty()
    with llm, contextlib.suppress(EOFError):
        if interactive:
            print("/clear starts again, Ctrl-C stops a reply, Ctrl-D leaves.", file=sys.stderr)
        while (line := input("> " if interactive else "")).strip() not in ("/exit", "/quit"):
            if line.strip() == "/clear":
                messages = _opening(args)
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    outputs = llm.chat(asked, params, chat_template_kwargs=_variables(args))
                    reply = asyncio.run(_show(outputs))
                except RequestError as error:
                    print(f"plait: error: {error}", file=sys.stderr)
                    continue
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                    print()
                    continue
                said = {"content": reply.content, "reasoning_content": reply.reasoning_content}
                messages = [*asked, {"role": "assistant", **said}]
