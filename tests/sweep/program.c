// The program of every run of the sweep. It prints NAME once its tree is complete.
//
//   program NAME exit|flaky|leave|stay CODE
//
// `flaky` exits with CODE the first time and 0 afterwards. `leave` exits and `stay` does not; both
// first start a child in another session, and under it a grandchild that ignores TERM.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// Longer than any case, so that a tree which should have been ended is seen.
enum { LIFETIME_S = 120 };

static void linger(void) {
    sleep(LIFETIME_S);
    _exit(98);
}

static void grow(void) {
    int ready[2];
    char nothing;
    if (pipe(ready)) _exit(96);

    if (!fork()) {
        setsid();
        signal(SIGTERM, SIG_IGN);
        if (fork()) {
            signal(SIGTERM, SIG_DFL);
            close(ready[1]);
            linger();
        }
        close(ready[1]);
        linger();
    }

    close(ready[1]);
    if (read(ready[0], &nothing, 1)) _exit(96);
}

int main(int count, char **words) {
    if (count != 4) return 97;
    const char *name = words[1], *kind = words[2];

    if (!strcmp(kind, "leave") || !strcmp(kind, "stay")) grow();
    dprintf(1, "%s\n", name);

    if (!strcmp(kind, "stay")) linger();
    if (!strcmp(kind, "flaky") && mkdir(name, 0700)) return 0;
    return atoi(words[3]);
}
