; The allocator. memory.py states its contract, and appends its two constants.
;
; A call's first word heads a list of its live allocations, and its second is that list's lock.
; The 64 bytes before an allocation are its %Header.

%Header = type {
  ptr, ; 0 the next allocation's header
  i64, ; 1 the bytes that were asked for
  ptr, ; 2 the block that the C library gave us
  i64, ; 3 its size class, or 0 if it is too small to keep
  i64  ; 4 whether it outlives the call
}

; Idle blocks, each as its address (a multiple of 4096) plus its size class. A slot changes hands
; by one atomic exchange, so there is no lock for a forked child to inherit.
@idle = internal global [64 x i64] zeroinitializer
@idle_bytes = internal global i64 0
@victim = internal global i64 0

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @sched_yield()

define ptr @terrace_allocate(ptr %call, i64 %bytes, i64 %alignment) {
entry:
  %absurd = icmp ugt i64 %bytes, u0x100000000000000
  br i1 %absurd, label %refused, label %choose
choose:
  %large = icmp uge i64 %bytes, 65536
  %modest = icmp ule i64 %alignment, 2048
  %recycled = and i1 %large, %modest
  br i1 %recycled, label %big, label %small
small:
  %twice = shl i64 %alignment, 1
  %padded = add i64 %bytes, %twice
  %mask = sub i64 0, %alignment
  %size = and i64 %padded, %mask
  %little = call ptr @aligned_alloc(i64 %alignment, i64 %size)
  br label %check
big:
  ; Data starts half a page in. NumPy's own arrays start just past a page's edge, and a load that
  ; closely follows a store modulo 4096 has to wait for it.
  %needed = add i64 %bytes, 2049
  %big_class = call i64 @class_of(i64 %needed)
  %taken = call ptr @take(i64 %big_class)
  br label %check
check:
  %block = phi ptr [%little, %small], [%taken, %big]
  %class = phi i64 [0, %small], [%big_class, %big]
  %lead = phi i64 [%alignment, %small], [2048, %big]
  %none = icmp eq ptr %block, null
  br i1 %none, label %refused, label %enlist
enlist:
  %data = getelementptr i8, ptr %block, i64 %lead
  %header = getelementptr i8, ptr %data, i64 -64
  call void @lock(ptr %call)
  %first = load ptr, ptr %call
  %h0 = insertvalue %Header zeroinitializer, ptr %first, 0
  %h1 = insertvalue %Header %h0, i64 %bytes, 1
  %h2 = insertvalue %Header %h1, ptr %block, 2
  %h3 = insertvalue %Header %h2, i64 %class, 3
  store %Header %h3, ptr %header
  store ptr %header, ptr %call
  call void @unlock(ptr %call)
  ret ptr %data
refused:
  ret ptr null
}

define void @terrace_release(ptr %call, ptr %pointer) {
entry:
  call void @lock(ptr %call)
  %link = call ptr @find(ptr %call, ptr %pointer)
  %header = load ptr, ptr %link
  %foreign = icmp eq ptr %header, null
  br i1 %foreign, label %ignore, label %remove
remove:
  %next = load ptr, ptr %header
  store ptr %next, ptr %link
  call void @unlock(ptr %call)
  call void @terrace_recycle(ptr %header)
  ret void
ignore:
  call void @unlock(ptr %call)
  ret void
}

define ptr @terrace_keep(ptr %call, ptr %pointer) {
entry:
  %link = call ptr @find(ptr %call, ptr %pointer)
  %header = load ptr, ptr %link
  %foreign = icmp eq ptr %header, null
  br i1 %foreign, label %done, label %mark
mark:
  %kept_at = getelementptr %Header, ptr %header, i64 0, i32 4
  store i64 1, ptr %kept_at
  br label %done
done:
  ret ptr %header
}

define void @terrace_finish(ptr %call) {
entry:
  %first = load ptr, ptr %call
  br label %look
look:
  %header = phi ptr [%first, %entry], [%next, %judge], [%next, %drop]
  %end = icmp eq ptr %header, null
  br i1 %end, label %done, label %judge
judge:
  %fields = load %Header, ptr %header
  %next = extractvalue %Header %fields, 0
  %kept = extractvalue %Header %fields, 4
  %stays = icmp ne i64 %kept, 0
  br i1 %stays, label %look, label %drop
drop:
  call void @terrace_recycle(ptr %header)
  br label %look
done:
  ret void
}

define void @terrace_recycle(ptr %header) {
entry:
  %fields = load %Header, ptr %header
  %block = extractvalue %Header %fields, 2
  %class = extractvalue %Header %fields, 3
  %small = icmp eq i64 %class, 0
  br i1 %small, label %discard, label %weigh
weigh:
  %capacity = call i64 @capacity_of(i64 %class)
  %limit = load i64, ptr @idle_limit
  %oversize = icmp ugt i64 %capacity, %limit
  br i1 %oversize, label %discard, label %admit
admit:
  %address = ptrtoint ptr %block to i64
  %ticket = or i64 %address, %class
  atomicrmw add ptr @idle_bytes, i64 %capacity monotonic
  br label %look
look:
  %index = phi i64 [0, %admit], [%following, %advance]
  %slot = getelementptr i64, ptr @idle, i64 %index
  %exchange = cmpxchg ptr %slot, i64 0, i64 %ticket release monotonic
  %placed = extractvalue {i64, i1} %exchange, 1
  br i1 %placed, label %trim, label %advance
advance:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, 64
  br i1 %more, label %look, label %displace
displace:
  call void @evict(i64 %ticket)
  br label %trim
trim:
  %tries = phi i64 [0, %look], [0, %displace], [%more_tries, %shed]
  %total = load atomic i64, ptr @idle_bytes monotonic, align 8
  %over = icmp sgt i64 %total, %limit
  %patient = icmp ult i64 %tries, 64
  %again = and i1 %over, %patient
  br i1 %again, label %shed, label %done
shed:
  call void @evict(i64 0)
  %more_tries = add i64 %tries, 1
  br label %trim
discard:
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

define i64 @terrace_idle_bytes() {
  %total = load atomic i64, ptr @idle_bytes monotonic, align 8
  ret i64 %total
}

; Frees what is in the next slot in turn, and leaves `ticket` there.
define internal void @evict(i64 %ticket) {
entry:
  %turn = atomicrmw add ptr @victim, i64 1 monotonic
  %index = and i64 %turn, 63
  %slot = getelementptr i64, ptr @idle, i64 %index
  %old = atomicrmw xchg ptr %slot, i64 %ticket acq_rel
  %empty = icmp eq i64 %old, 0
  br i1 %empty, label %done, label %drop
drop:
  %block = call ptr @redeem(i64 %old)
  call void @free(ptr %block)
  br label %done
done:
  ret void
}

define internal ptr @redeem(i64 %ticket) alwaysinline {
  %class = and i64 %ticket, 4095
  %capacity = call i64 @capacity_of(i64 %class)
  atomicrmw sub ptr @idle_bytes, i64 %capacity monotonic
  %address = and i64 %ticket, -4096
  %block = inttoptr i64 %address to ptr
  ret ptr %block
}

; An idle block of this class, or else a new one, or null.
define internal ptr @take(i64 %class) alwaysinline {
entry:
  br label %look
look:
  %index = phi i64 [0, %entry], [%following, %advance]
  %slot = getelementptr i64, ptr @idle, i64 %index
  %ticket = load atomic i64, ptr %slot monotonic, align 8
  %its_class = and i64 %ticket, 4095
  %fits = icmp eq i64 %its_class, %class
  br i1 %fits, label %claim, label %advance
claim:
  %exchange = cmpxchg ptr %slot, i64 %ticket, i64 0 acquire monotonic
  %claimed = extractvalue {i64, i1} %exchange, 1
  br i1 %claimed, label %reuse, label %advance
advance:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, 64
  br i1 %more, label %look, label %create
reuse:
  %old = call ptr @redeem(i64 %ticket)
  ret ptr %old
create:
  %capacity = call i64 @capacity_of(i64 %class)
  %huge = icmp uge i64 %capacity, u0x200000
  %alignment = select i1 %huge, i64 u0x200000, i64 4096
  %slack = sub i64 %alignment, 1
  %padded = add i64 %capacity, %slack
  %mask = sub i64 0, %alignment
  %size = and i64 %padded, %mask
  %new = call ptr @aligned_alloc(i64 %alignment, i64 %size)
  %given = icmp ne ptr %new, null
  %advised = and i1 %huge, %given
  br i1 %advised, label %advise, label %done
advise:
  %advice = load i32, ptr @huge_page_advice
  call i32 @madvise(ptr %new, i64 %size, i32 %advice)
  br label %done
done:
  ret ptr %new
}

; Class 16 * shift + units holds units << shift bytes, with units from 5 to 8.
define internal i64 @class_of(i64 %bytes) alwaysinline {
  %last = sub i64 %bytes, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 false)
  %shift = sub i64 61, %zeros
  %whole = lshr i64 %last, %shift
  %units = add i64 %whole, 1
  %high = shl i64 %shift, 4
  %class = or i64 %high, %units
  ret i64 %class
}

define internal i64 @capacity_of(i64 %class) alwaysinline {
  %units = and i64 %class, 15
  %shift = lshr i64 %class, 4
  %capacity = shl i64 %units, %shift
  ret i64 %capacity
}

; The link that leads to the allocation round `pointer`, or else the last link, which is null.
define internal ptr @find(ptr %call, ptr %pointer) alwaysinline {
entry:
  %address = ptrtoint ptr %pointer to i64
  br label %look
look:
  %link = phi ptr [%call, %entry], [%header, %test]
  %header = load ptr, ptr %link
  %end = icmp eq ptr %header, null
  br i1 %end, label %done, label %test
test:
  %bytes_at = getelementptr %Header, ptr %header, i64 0, i32 1
  %bytes = load i64, ptr %bytes_at
  %start = ptrtoint ptr %header to i64
  %data = add i64 %start, 64
  %distance = sub i64 %address, %data
  %inside = icmp ule i64 %distance, %bytes
  br i1 %inside, label %done, label %look
done:
  ret ptr %link
}

define internal void @lock(ptr %call) alwaysinline {
entry:
  %word = getelementptr i64, ptr %call, i64 1
  br label %try
try:
  %held = atomicrmw xchg ptr %word, i64 1 acquire
  %won = icmp eq i64 %held, 0
  br i1 %won, label %done, label %wait
wait:
  call i32 @sched_yield()
  br label %try
done:
  ret void
}

define internal void @unlock(ptr %call) alwaysinline {
  %word = getelementptr i64, ptr %call, i64 1
  store atomic i64 0, ptr %word release, align 8
  ret void
}
