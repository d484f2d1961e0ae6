/* What follows each opcode in 64-bit mode, a row for each high digit.
 *
 *     .  unknown, or refused      m  a ModRM operand          M  that and a byte
 *     -  nothing                  b  a byte                   Z  ModRM and 2 or 4 bytes
 *     z  2 or 4 bytes             v  2, 4 or 8 bytes          o  an address
 *     e  3 bytes                  *  see the decoder
 *
 * Left out, since no current CPU has them or they change how code runs: 3DNow!, XOP, VIA's and
 * APX's instructions, far transfers, sysenter, and loading GS. */
#pragma once

/* clang-format off */
static const char ONE_BYTE[] =
    "mmmmbz..mmmmbz.*" "mmmmbz..mmmmbz.." "mmmmbz..mmmmbz.." "mmmmbz..mmmmbz.."
    "................" "----------------" "..*m....zZbM----" "****************"
    "MZ.Mmmmmmmmmmm**" "----------.-----" "oooo----bz------" "bbbbbbbbvvvvvvvv"
    "MM****M*e-..**.." "mmmm...-mmmmmmmm" "****bbbb**.*----" ".-..*-**------m*";

static const char TWO_BYTES[] =
    "m*mm.*-.--.*.m.." "mmmmmmmmmmmmmmmm" "........mmmmmmmm" "----....*.*....."
    "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm-*m..mmmm"
    "****************" "mmmmmmmmmmmmmmmm" "--*mMm..-..mMm*m" "mmmmm.mmmmMmmmmm"
    "mmMmMMMm--------" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm";

static const char LEGACY_38[] =
    "mmmmmmmmmmmm...." "m...mm.m....mmm." "mmmmmm..mmmm...." "mmmmmm.mmmmmmmmm"
    "mm.............." "................" "................" "................"
    "mmm............." "................" "................" "................"
    "........mmmmmm.m" "........m..mmmmm" "................" "mm...mm.mmmmm...";

static const char LEGACY_3A[] =
    "........MMMMMMMM" "....MMMM........" "MMM............." "................"
    "MMM.M..........." "................" "MMMM............" "................"
    "................" "................" "................" "................"
    "............M.MM" "...............M" "................" "M...............";

static const char VEX_MAPS[3][257] = {
    "................" "mmmmmmmm........" "........mmmmmmmm" "................"
    ".mm.mmmm..mm...." "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm-....mmmm"
    "................" "mmmm....mm......" "..............m." "................"
    "..M.MMM........." "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "mmmmmmmmmmmmmmm.",

    "mmmmmmmmmmmmmmmm" "...m..mmmmm.mmm." "mmmmmm..mmmmmmmm" "mmmmmmmmmmmmmmmm"
    "mm...mmm.m.m...." "mmmm....mmm.m.m." "............m..." "..m.....mm......"
    "............m.m." "mmmm..mmmmmmmmmm" "......mmmmmmmmmm" "mm..mmmmmmmmmmmm"
    "...........mmm.m" "..mm......mmmmmm" "mmmmmmmmmmmmmmmm" "..mm.mmm........",

    "MMM.MMM.MMMMMMMM" "....MMMMMM...M.." "MMM............." "MMMM....MM......"
    "MMM.M.M.MMMMM..." "............MMMM" "MMMM....MMMMMMMM" "........MMMMMMMM"
    "................" "................" "................" "................"
    "..............MM" "..............MM" "................" "M...............",
};

static const char EVEX_MAPS[7][257] = {
    [1] =
    "................" "mmmmmmmm........" "........mmmmmmmm" "................"
    "................" ".m..mmmmmmmmmmmm" "mmmmmmmmmmmmmmmm" "MMMMmmm.mmmm..mm"
    "................" "................" "................" "................"
    "..M.MMM........." ".mmmmmm.mmmmmmmm" "mmmmmmmmmmmmmmmm" ".mmmmmm.mmmmmmm.",
    [2] =
    "m...m......mmm.." "mmmmmmm.mmmmmmmm" "mmmmmmmmmmmmmm.." "mmmmmmmmmmmmmmmm"
    "m.mmmmmm....mmmm" "mmmmmm..mmmm...." "..mmmmm.m......." "mmmm.mmmmmmmmmmm"
    "...m....mmmm.m.m" "mmmm..mmmmmmmmmm" "mmmm..mmmmmmmmmm" "....mmmmmmmmmmmm"
    "....m.mmm.mmmm.m" "............mmmm" "................" "................",
    [3] =
    "MM.MMM..MMMM...M" "....MMMMMMMM.MMM" "MMMM.MMM........" "........MMMM..MM"
    "..MMM..........." "MM..MMMM........" "......MM........" "MMMM............"
    "................" "................" "................" "................"
    "..M...........MM" "................" "................" "................",
    [5] =
    "................" "mm...........m.." "..........m.mmmm" "................"
    "................" ".m......mmmmmmmm" "..............m." "........mmmmmmm."
    "................" "................" "................" "................"
    "................" "................" "................" "................",
    [6] =
    "................" "...m............" "............mm.." "................"
    "..mm........mmmm" "......mm........" "................" "................"
    "................" "......mmmmmmmmmm" "......mmmmmmmmmm" "......mmmmmmmmmm"
    "................" "......mm........" "................" "................",
};
/* clang-format on */
