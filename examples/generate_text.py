"""Chat with a language model for two turns. The second reuses the cache, which stays on the device.

pip install ".[chat]"
python examples/generate_text.py smollm2

docs/language-models.md shows how to make that folder, and which other models will do.
"""

import argparse

import anygpu

QUESTIONS = ["What is the capital of France?", "And of Italy?"]


def main() -> None:
    parser = argparse.ArgumentParser(description="Chat with a language model for two turns.")
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--tokens", type=int, default=30, help="the most in each reply")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    model = anygpu.Generator(arguments.model, arguments.device, max_length=512, fallback=False)
    messages = [{"role": "system", "content": "Be brief."}]
    for question in QUESTIONS:
        print(">", question)
        messages.append({"role": "user", "content": question})
        reply = ""
        for text in model.chat(messages, max_new_tokens=arguments.tokens):
            print(text, end="", flush=True)
            reply += text
        print()
        messages.append({"role": "assistant", "content": reply})


if __name__ == "__main__":
    main()
