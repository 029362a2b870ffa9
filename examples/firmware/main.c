/* Reads a digit with the exported model. There is no operating system and no interpreter. */
#include <stdio.h>

#include "digits.h"

static const char picture[] =
    "                "
    "                "
    "    ########    "
    "    ########    "
    "          ##    "
    "         ##     "
    "         ##     "
    "        ##      "
    "        ##      "
    "       ##       "
    "       ##       "
    "      ##        "
    "      ##        "
    "      #         "
    "                "
    "                ";

static _Alignas(DIGITS_ARENA_ALIGNMENT) char arena[DIGITS_ARENA_BYTES];
static digits_input0_t ink[DIGITS_INPUT0_ELEMENTS];

int main(void) {
    digits_output0_t log_probabilities[DIGITS_OUTPUT0_ELEMENTS];
    digits_output1_t best[DIGITS_OUTPUT1_ELEMENTS];
    for (int i = 0; i < DIGITS_INPUT0_ELEMENTS; i++) ink[i] = picture[i] == '#';

    digits_init(arena);
    int status = digits_run(arena, ink, log_probabilities, best);
    if (status == 0) printf("I read a %d.\n", (int)best[0]);
    return status;
}
