/* A library, of which two builds differ in one byte of code. */
int number(void) {
    return NUMBER;
}
