"""Another program's flag gets jaxq's own for a hint."""

import pytest

from jaxq.cli import main


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("serve m --ctx-size 4096", "--ctx-size. Use --context."),
        ("chat m -c 4096", "-c. Use --context."),
        ("generate m hi --max-model-len=4096", "--max-model-len. Use --context."),
        ("plan m --max_model_len 4096", "--max_model_len. Use --context."),
        ("serve m --served-model-name a", "Use --name."),
        ("serve m -np 4", "-np. Use --max-batch."),
        ("generate m hi -n 4", "-n. Use --max-tokens."),
        ("chat m -t 4", "-t. Use --threads."),
        ("serve m -ngl 99", "-ngl. Leave it out"),
        ("serve --model m", "Give the model as an argument"),
        ("inspect m --ctx-size 1", "--ctx-size. See --help."),
        ("serve m --contxt 1", "--context"),
    ],
)
def test_the_hint_names_a_flag_that_the_command_has(capsys, line, hint):
    with pytest.raises(SystemExit) as status:
        main(line.split())
    assert status.value.code == 2 and hint in capsys.readouterr().err
