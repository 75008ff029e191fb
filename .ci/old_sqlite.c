/* Preloaded beside an old SQLite from conda-forge, for .ci/old-sqlite. */
#include <stdlib.h>

int sqlite3_auto_extension(void (*)(void));
int sqlite3_limit(void *database, int limit, int value);

/* A Python that was built against a newer SQLite refers to these. nstar never calls them. */
void sqlite3_serialize(void) { abort(); }
void sqlite3_deserialize(void) { abort(); }

/* conda-forge raises the number of parameters in a statement. SQLite's own default was 999. */
static int limit_parameters(void *database) {
    sqlite3_limit(database, 9 /* SQLITE_LIMIT_VARIABLE_NUMBER */, 999);
    return 0;
}

__attribute__((constructor)) static void at_load(void) {
    sqlite3_auto_extension((void (*)(void))limit_parameters);
}
