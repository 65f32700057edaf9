#pragma once

// How many of `INSTRUCTION_SETS` in `__init__.py` this CPU runs. Each includes those before it.
extern "C" __attribute__((visibility("default"))) int jaxq_instruction_sets();
