/* Who holds how much of each stand-in GPU. Every process that names the same file shares them. */
#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define LEDGER_SLOTS 256
#define LEDGER_CARDS 8

struct holder {
    pid_t pid; /* as the reader sees it; 0 if it is outside the reader's pid namespace */
    size_t bytes;
};

/* A card is numbered as NVML does it, and a device as CUDA_VISIBLE_DEVICES has it. */
int ledger_cards(void);
int ledger_card_of(int device); /* -1 if the process sees no such device */
size_t ledger_capacity(void);
size_t ledger_free_bytes(int card);
bool ledger_take(int card, size_t bytes); /* false, and nothing taken, if it does not fit */
void ledger_give_back(int card, size_t bytes);
unsigned ledger_holders(int card, struct holder found[LEDGER_SLOTS]);
