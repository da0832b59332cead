/* Gathers the static shared variables, a page away from anything that a kernel may read. */
SECTIONS {
  .shared (NOLOAD) : {
    . += 4096;
    . = ALIGN(16);
    shared_begin = .;
    *(.bss .bss.*)
    shared_end = .;
    . += 16;
  }
} INSERT BEFORE .bss;
