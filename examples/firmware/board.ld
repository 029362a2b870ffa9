/* The memory of Arm's MPS2 and MPS3 boards. The AN505 starts in the secure state, elsewhere. */
MEMORY {
    FLASH (rx) : ORIGIN = DEFINED(flash_start) ? flash_start : 0x00000000, LENGTH = 512K
    RAM (rw)   : ORIGIN = DEFINED(ram_start) ? ram_start : 0x20000000, LENGTH = 512K
}
ENTRY(reset)
SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
    .ARM.exidx : { *(.ARM.exidx*) } > FLASH
    .data : ALIGN(8) { data_start = .; *(.data*) data_end = .; } > RAM AT > FLASH
    .bss : { *(.bss*) *(COMMON) end = .; } > RAM
    data_image = LOADADDR(.data);
    stack_top = ORIGIN(RAM) + LENGTH(RAM);
}
