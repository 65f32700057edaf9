"""One turn that every protocol must carry: a thought, some text and two calls."""

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = [{"role": "user", "content": "Weather?"}]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TURN = "<think>\nHm.\n</think>\n\nWait.\n" + "\n".join(
    call("weather", f'{{"city": "{c}"}}') for c in ("Oslo", "東京")
)
# What the template must get back, once the client has answered the calls.
HISTORY = (
    f"<|turn|>assistant\n{TURN}<|eos|>\n"
    "<|turn|>tool\nSnow<|eos|>\n<|turn|>tool\nRain<|eos|>\n<|turn|>assistant\n"
)
RESULTS = ("Snow", "Rain")
