/* From reset to main on a Cortex-M. Output and the exit status go to QEMU by semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

extern char data_image[], data_start[], data_end[], end[], stack_top[];
extern void initialise_monitor_handles(void);
extern int main(void);

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* CPACR: switch on the FPU and Helium */
    __asm__ volatile("dsb; isb");
    memcpy(data_start, data_image, data_end - data_start);
    memset(data_end, 0, end - data_end);
    initialise_monitor_handles();
    int status = main();
    fflush(NULL);
    _exit(status);
}

static void fault(void) { _exit(99); }

__attribute__((section(".vectors"), used))
static void *const vectors[] = {stack_top, reset, fault, fault};
