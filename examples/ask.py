"""Asks the base model and every adapter one question, all at once, so that they share a batch."""

import argparse
import asyncio
import os

import openai


async def ask(client: openai.AsyncOpenAI, model: str, question: str, max_tokens: int) -> str:
    try:
        completion = await client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": question}],
            max_completion_tokens=max_tokens,
            temperature=0,
        )
    except openai.APIStatusError as error:
        return f"(failed: {error.message})"
    return completion.choices[0].message.content or ""


async def ask_all(url: str, question: str, max_tokens: int) -> None:
    # The client wants a key even when the server does not.
    key = os.environ.get("LORA_SERVE_API_KEY") or "none"
    async with openai.AsyncOpenAI(base_url=url, api_key=key) as client:
        models = [model.id async for model in client.models.list()]
        answers = await asyncio.gather(
            *(ask(client, model, question, max_tokens) for model in models)
        )
    for model, answer in zip(models, answers, strict=True):
        print(f"[{model}]\n{answer}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    try:
        asyncio.run(ask_all(args.url, args.question, args.max_tokens))
    except openai.APIError as error:
        raise SystemExit(f"Cannot ask {args.url}: {error.message}") from None


if __name__ == "__main__":
    main()
